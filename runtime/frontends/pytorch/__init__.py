"""Record what a PyTorch model does as a graph."""
