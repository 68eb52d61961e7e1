"""Kernels follow the flow of data, whatever order the statements were written in."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Calls, graph_of, meta, only_row, profiled
from neuronscope.profiler.running.estimate import compile_program
from neuronscope.runtime.options import parse_options
from neuronscope.traces.units import MIB


def kernels_of(run):
    return [list(ops) for _, ops in run.ops.iloc[:-1].groupby("kernel")["op"]]


def with_layers(function, count=3):
    layers = nn.ModuleList(nn.Linear(512, 512, bias=False, device="meta") for _ in range(count))
    return Calls(lambda self, *inputs: function(*self.layers, *inputs), layers=layers)


def test_branches_that_meet_are_one_kernel_that_moves_each_tensor_once():
    def adamw(p, g, m, v):
        return p * (1 - 1e-5) - 0.01 * (0.9 * m + 0.1 * g) / ((1000 * (0.999 * v + 0.001 * g * g)).sqrt() + 1e-8)

    run = profiled(adamw, *(meta(10944, 2048) for _ in range(4)))

    assert len(kernels_of(run)) == 1
    assert run.summary.hbm_bytes == 5 * 10944 * 2048 * 4


def rotated(x, cos, sin):
    return x * cos + torch.cat((-x[:, 256:], x[:, :256]), -1) * sin


def projections_first(query, key, value, x, cos, sin):
    q, k, v = query(x), key(x), value(x)
    return rotated(q, cos, sin), rotated(k, cos, sin), v


def one_at_a_time(query, key, value, x, cos, sin):
    return rotated(query(x), cos, sin), rotated(key(x), cos, sin), value(x)


def gate_late(gate, up, down, x, residual, _):
    skipped = residual * 0.5
    g, u = gate(x), up(x)
    return down(F.silu(g) * u) + skipped


def gate_early(gate, up, down, x, residual, _):
    return down(F.silu(gate(x)) * up(x)) + residual * 0.5


@pytest.mark.parametrize("spellings", [(projections_first, one_at_a_time), (gate_late, gate_early)])
def test_the_order_of_statements_does_not_matter(spellings):
    first, second = (profiled(with_layers(function), *(meta(8192, 512) for _ in range(3))) for function in spellings)

    assert len(kernels_of(first)) == 3
    assert kernels_of(first) == kernels_of(second)
    assert first.summary.device_time_s == second.summary.device_time_s


def test_an_update_in_place_does_not_pass_a_reader_of_the_old_value():
    def run(first, second, x):
        y = first(x)
        return second(y), y.relu_()

    assert kernels_of(profiled(with_layers(run, 2), meta(8, 512))) == [["aten.linear"], ["aten.linear"], ["aten.relu_"]]


def test_a_kernel_that_writes_a_part_of_a_tensor_loads_the_rest():
    def run(x, row):
        x[0] = row
        return x.sum()

    assert only_row(profiled(run, meta(4, 128), meta(128)), "aten.sum").hbm_bytes == 3 * 128 * 4 + 4


def test_results_are_not_made_long_before_they_are_needed():
    def peak_bytes(layers):
        def run(x, scales, weight):
            shared = x @ weight
            for scale in scales[:layers]:
                x = (shared * scale) @ weight + x
            return x

        return profiled(run, meta(32 * 1024, 512), meta(24, 512), meta(512, 512)).summary.peak_memory_bytes

    assert peak_bytes(24) - peak_bytes(8) < MIB


@pytest.mark.parametrize("seed", range(20))
def test_every_operator_sees_the_same_writes_after_fusion(seed):
    def run(*inputs):
        chooser = random.Random(seed)
        tensors = list(inputs)
        steps = torch.mul, torch.matmul, torch.Tensor.add_, lambda a, b: a[:2].copy_(b[2:]) * torch.rand(4)
        for _ in range(30):
            result = chooser.choice(steps)(*chooser.sample(tensors[-6:], 2))
            if result.shape == (4, 4) and not any(result is tensor for tensor in tensors):
                tensors.append(result)
        return tensors

    def writes_seen(fusion):
        program = compile_program(graph, parse_options({"fusion": fusion}))
        writers, seen = {}, {}
        for kernel in program.stages[0].kernels:
            for node in (counted.node for counted in kernel):
                seen[node.op, node.operands, node.written, *(writers.get(view.buffer) for view in node.operands)] = True
                writers |= {view.buffer: (node.op, node.operands) for view in node.written}
        return seen

    graph = graph_of(run, *(meta(4, 4) for _ in range(3)), shape_only=True)

    assert writes_seen(fusion=True) == writes_seen(fusion=False)
