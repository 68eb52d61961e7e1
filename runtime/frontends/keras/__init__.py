"""Capture Keras models. On Keras's PyTorch back end, they call PyTorch's operators and are recorded like any other."""
