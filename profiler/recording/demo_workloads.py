"""The real models that `neuron-top --demo` runs, a process each."""

import os
import sys
import threading
import time
from collections import OrderedDict
from itertools import count

import torch
from torch import nn

from neuronscope.profiler.recording.entry_points import trace
from neuronscope.runtime.frontends.models.demo import demo

INSTANCE = "inf2.24xlarge"


def _exit_with_parent() -> None:
    """Standard input closes however the parent ends."""
    sys.stdin.read()
    os._exit(0)


def _named(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def run(name: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    model, inputs = demo()
    options: dict[str, object] = {"auto_cast": "matmult"}
    if name == "streaming-tp4":
        layers = [_named(up=nn.Linear(2048, 4096), act=nn.GELU(), down=nn.Linear(4096, 2048)) for _ in range(4)]
        model, inputs, options = _named(layers=nn.Sequential(*layers)), (torch.randn(1, 2048),), {"tp": 4}
    elif name == "slow-loader":
        model = _named(stem=nn.Conv2d(3, 64, 7, 2), act=nn.ReLU(), pool=nn.MaxPool2d(8))
        inputs = (torch.randn(4, 3, 224, 224),)
    compiled = trace(model.eval(), inputs, batch=None, shape_only=False, instance=INSTANCE, **options)
    for step in count():
        compiled(*inputs)
        if name == "slow-loader":
            time.sleep(0.002 * (1 + step // 100 % 4))


if __name__ == "__main__":
    run(sys.argv[1])
