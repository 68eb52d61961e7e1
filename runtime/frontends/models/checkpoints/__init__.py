"""What a checkpoint's own files say of how its weights are stored."""
