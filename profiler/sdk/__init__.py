"""Run scripts that were written for AWS's SDK: `torch_neuronx` under `inspect`, and the backends of `torch.compile`.

As on AWS, `trace` gives a TorchScript module (`traced_module`) whose one operator runs a stored program (`loaded`).
So PyTorch's own `torch.jit.save`, `torch.jit.load` and `torch.jit.script` all work on it.
"""
