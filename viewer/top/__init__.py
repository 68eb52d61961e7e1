"""`neuron-top`. Nothing here imports PyTorch, and the live view does without pandas too."""
