"""Short ways to get from a model to the thing under test."""

import asyncio
import io
from collections import OrderedDict
from pathlib import Path

import torch
from rich.console import Console
from torch import nn

import neuronscope
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.running.estimate import estimate
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.options import parse_options
from neuronscope.traces.combine import combine

ROOT = Path(__file__).parents[1]
REFERENCE_MODELS = ROOT / "profiler/validation/reference/models"


def graph_of(model, *inputs, shape_only=False):
    return capture(model, inputs, {}, shape_only=shape_only).graph


def tables_of(graph, **options):
    return Analysis(combine([estimate(graph, parse_options(options))[1]], [0])).main


def profiled(model, *inputs, **options):
    """The tables of one emulated call. Nothing is computed."""
    return tables_of(graph_of(model, *inputs, shape_only=True), **options)


def only_row(tables, op):
    (row,) = tables.ops[tables.ops["op"] == op].itertuples()
    return row


def op_names(tables):
    return list(tables.ops["op"])[:-1]


def recorded(model, *inputs, **options):
    compiled = neuronscope.trace(model, inputs, **options)
    with neuronscope.profile() as run:
        compiled(*inputs)
    return run


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)).eval()


class Calls(nn.Module):
    """A module whose forward is `function(self, *inputs)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


AWKWARD_NAME = '=a"b\\c\n</script><img src=x onerror=alert(1)>[bold]\x1b[31m%{x}{{7*7}}'


def awkwardly_named():
    return nn.Sequential(OrderedDict([(AWKWARD_NAME, nn.Linear(512, 512)), ("plain", nn.Linear(512, 8))]))


def drive(app, *steps, size=(80, 24)):
    """The screen at the start, and after each step: keys with spaces between, a new size, or a function."""

    async def play():
        async with app.run_test(size=size) as pilot:
            screens = []
            for step in "", *steps:
                if isinstance(step, str):
                    await pilot.press(*step.split())
                elif isinstance(step, tuple):
                    await pilot.resize_terminal(*step)
                else:
                    step()
                await pilot.pause()
                await pilot.pause()
                screens.append(screen_of(app))
            return screens

    return asyncio.run(play())


def screen_of(app):
    console = Console(width=app.size.width, file=io.StringIO(), color_system=None)
    console.print(app.screen._compositor.render_full_update(), end="")
    return "\n".join(line.rstrip() for line in console.file.getvalue().splitlines()) + "\n"
