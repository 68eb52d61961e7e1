"""Executing a sharded graph for every rank."""

import pytest
import torch
from msgspec.structs import replace

from helpers import Calls, mlp
from neuronscope.profiler.running.estimate import compile_program
from neuronscope.runtime.compiler.training.loss import with_loss
from neuronscope.runtime.executor.interpreter import Interpreter
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.ir.graph import Buffer, Graph, Node, View
from neuronscope.runtime.options import parse_options
from neuronscope.traces.settings.workload import Workload


def test_sharded_replicas_learn_as_one_core_does():
    model = Calls(lambda self, x: self.layers(x).square().sum(), layers=mlp())
    captured = capture(model, (torch.randn(4, 64),), {}, trains=True)
    graph = with_loss(replace(captured.graph, workload=Workload("train", 4)))

    def losses(**options):
        parsed = parse_options({"instance": "trn1.32xlarge", "grad_accum": 2, "optimizer": "momentum", **options})
        interpreter = Interpreter(compile_program(graph, parsed).graph, captured.values, parsed.tp)
        return [float(interpreter.run(captured.example)[0]) for _ in range(3)]

    on_one_core = losses()

    assert on_one_core[0] > on_one_core[1] > on_one_core[2]
    assert losses(tp=2, dp=2) == pytest.approx(on_one_core, rel=1e-4)


@pytest.mark.parametrize("kind", ["state", "input"])
def test_each_rank_updates_its_own_copy_of_a_given_tensor(kind):
    whole = View(0, (4,), (1,), "fp32")
    given, half, total = (View(buffer, (2,), (1,), "fp32") for buffer in (1, 2, 3))
    buffers = (Buffer("constant", 4, "fp32"), Buffer(kind, 2, "fp32"), *[Buffer("activation", 2, "fp32")] * 2)
    nodes = (
        Node("neuronscope.take", {"self": whole, "axis": 0, "size": 2, "starts": (0, 2), "counts": (2, 2)}, (half,)),
        Node("aten.add_", {"self": given, "other": half}, overload="Tensor", mutates=("self",)),
        Node("neuronscope.all_reduce", {"self": given}, (total,)),
    )
    graph = Graph("sum", buffers, nodes, inputs=(given,) if kind == "input" else (), outputs=(total,))
    values, inputs = {whole.buffer: torch.tensor([1.0, 2.0, 3.0, 4.0])}, []
    if kind == "input":
        inputs.append(torch.tensor([10.0, 20.0]))
    else:
        values[given.buffer] = torch.tensor([10.0, 20.0])

    (result,) = Interpreter(graph, values, ranks=2).run(inputs)

    assert result.tolist() == [(10 + 1) + (10 + 3), (20 + 2) + (20 + 4)]
