"""The real models that `neuron-top --demo` runs, each in a process of its own."""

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
    """Call the named workload's model until the parent process ends."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    model, inputs = demo()
    options: dict[str, object] = {"auto_cast": "matmult"}
    if name == "streaming-tp4":
        layers = [_named(up=nn.Linear(2048, 4096), act=nn.GELU(), down=nn.Linear(4096, 2048)) for _ in range(4)]
        model = _named(layers=nn.Sequential(*layers))
        inputs = (torch.randn(1, 2048),)
        options = {"tp": 4}
    elif name == "slow-loader":
        model = _named(stem=nn.Conv2d(3, 64, 7, 2), act=nn.ReLU(), pool=nn.MaxPool2d(8))
        inputs = (torch.randn(4, 3, 224, 224),)
    compiled = trace(model.eval(), inputs, batch=None, shape_only=False, instance=INSTANCE, **options)
    for call in count():
        compiled(*inputs)
        if name == "slow-loader":
            # The wait for data cycles through 2, 4, 6 and 8 ms, and changes every 100 calls.
            time.sleep(0.002 * (1 + call // 100 % 4))


if __name__ == "__main__":
    run(sys.argv[1])
