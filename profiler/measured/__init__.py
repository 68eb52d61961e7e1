"""Read measurements from real hardware into the same trace that the emulator writes. Only `host` needs PyTorch."""
