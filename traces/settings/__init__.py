"""What a run was asked to do. The compiler reads these settings, and the trace keeps them."""
