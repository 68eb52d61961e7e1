"""Every use of a private API of diffusers, so that an upgrade has one file to check."""

import torch
from diffusers.utils import torch_utils


def avoid_float64_as_on_neuron() -> None:
    """Have diffusers use FP32 in place of FP64 here, as it does on a Neuron device. Capture runs on the CPU."""
    torch_utils._DTYPE_UNSUPPORTED_DEVICES[torch.float64] |= {"cpu", "meta"}
