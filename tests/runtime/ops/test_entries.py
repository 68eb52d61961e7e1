"""An operator has one entry, which every pass and the reader of measured traces ask."""

import pytest

from neuronscope.profiler.measured.counting import RecordedInputs, count_operator
from neuronscope.runtime.compiler.shard.axes import argument_axes
from neuronscope.runtime.ir.graph import Gradient, Node, new_view
from neuronscope.runtime.ops import operator_named, work_of
from neuronscope.runtime.ops.elementwise import ELEMENTWISE
from neuronscope.runtime.ops.registry import declare


def test_one_declaration_serves_costing_sharding_gradients_and_measured_traces():
    buffers = []
    source, result, grad, source_grad = (new_view(buffers, (3, 5), "fp32") for _ in range(4))
    node = Node("aten.made_up", {"self": source}, (result,))
    gradient = Gradient(node, wanted=(0,), saved=(0,))
    backward = Node("aten.made_up_backward", {"grad": (grad,), "saved": (source,)}, (source_grad,), gradient=gradient)
    recorded = RecordedInputs(shapes=[[3, 5]], types=["float"])
    assert not work_of(node).modelled
    assert argument_axes(node, -1) is None
    assert "flops" not in count_operator("aten.made_up", recorded, "fp32")

    declare("made_up", ELEMENTWISE)

    assert work_of(node).flops == 3 * 5
    assert argument_axes(node, -1) == {"self": -1}
    assert work_of(backward).flops == 2 * 3 * 5  # The slope is computed, and then multiplied by the gradient.
    assert count_operator("aten.made_up", recorded, "fp32")["min_bytes"] == 2 * 3 * 5 * 4
    assert count_operator("aten.made_up_", recorded, "fp32")["flops"] == 3 * 5


def test_a_signature_for_measured_traces_gives_no_cost_in_the_emulator():
    entry = operator_named("aten.cudnn_batch_norm")

    assert entry.signature is not None
    assert entry.work is None


def test_an_operator_cannot_have_two_entries():
    with pytest.raises(ValueError, match=r"aten\.mm already has"):
        declare("mm", ELEMENTWISE)
