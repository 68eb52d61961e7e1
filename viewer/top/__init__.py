"""The `neuron-top` command. Nothing here imports PyTorch, and the live view does not import pandas either."""
