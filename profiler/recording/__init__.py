"""Record calls as they happen: those of compiled models, and those of plain PyTorch code."""
