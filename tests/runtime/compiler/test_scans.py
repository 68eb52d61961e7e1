"""A loop over time steps becomes one scan."""

import pytest
import torch

import neuronscope
from helpers import Calls, tables_of
from neuronscope.runtime.frontends.pytorch import shape_only
from neuronscope.runtime.frontends.pytorch.call import capture

STATE = 16


def selective_scan(self, delta, u, a, b, c):
    """Compute Mamba's scan for [batch, channels, steps], step by step."""
    decay = torch.exp(delta[:, :, None, :] * a[None, :, :, None])
    update = (delta * u)[:, :, None, :] * b[:, None, :, :]
    state = torch.zeros(decay.shape[:3])
    outputs = []
    for step in range(u.shape[-1]):
        state = decay[..., step] * state + update[..., step]
        outputs.append((state @ c[:, :, step, None])[..., 0])
    return torch.stack(outputs, -1), state


def scan_inputs(channels, steps, batch=1):
    delta, u = torch.rand(2, batch, channels, steps)
    b, c = torch.randn(2, batch, STATE, steps)
    return delta.clone(), u.clone(), -torch.rand(channels, STATE), b.clone(), c.clone()


def test_a_state_space_loop_is_one_kernel_that_stores_no_state():
    model, inputs = Calls(selective_scan), scan_inputs(channels=6, steps=9, batch=2)

    tables = tables_of(capture(model, inputs, {}).graph)

    torch.testing.assert_close(neuronscope.trace(model, inputs)(*inputs), model(*inputs))
    assert list(tables.ops["op"]).count("neuronscope.linear_scan") == 1
    assert tables.ops.query("op != '(overhead)'")["kernel"].nunique() == 1
    first_state = 2 * 6 * STATE
    in_and_out = sum(tensor.numel() for tensor in (*inputs, *model(*inputs)))
    assert tables.summary.hbm_bytes == 4 * (first_state + in_and_out)
    assert "which you must supply" in tables.record.notes[0].text


def moving_average(self, x, decay, order):
    state, states = torch.ones(x.shape[1:]), []
    for step in order:
        state = x[step] + state * decay
        states.append(state.tanh())
    return torch.cat(states)


@pytest.mark.parametrize(("order", "scans"), [(range(8), 1), ((0, 1, 2, 3, 4, 7, 5), 1), ((0, 2, 1, 4, 3, 6), 0)])
def test_only_evenly_spaced_steps_are_rolled_and_other_readers_keep_their_states(order, scans):
    model = Calls(lambda self, x, decay: moving_average(self, x, decay, order))
    inputs = torch.randn(8, 3, 5), torch.rand(5)

    tables = tables_of(capture(model, inputs, {}).graph)

    torch.testing.assert_close(neuronscope.trace(model, inputs)(*inputs), model(*inputs))
    assert list(tables.ops["op"]).count("neuronscope.linear_scan") == scans


def test_a_scan_takes_about_as_long_as_the_kernel_that_aws_measured():
    """AWS's tutorial measures 1.61 ms for its tuned kernel and 2.34 ms for its first. Nothing is fitted to them."""
    graph = capture(Calls(selective_scan), scan_inputs(channels=4096, steps=512), {}, shape_only=True).graph

    assert 1.61e-3 <= tables_of(graph, instance="trn1.2xlarge").summary.device_time_s <= 2.34e-3


def test_a_loop_has_its_shapes_inferred_once_and_keeps_each_slices_offset(monkeypatch):
    inferred = []
    infer_results = shape_only.infer_results
    monkeypatch.setattr(
        shape_only, "infer_results", lambda *call: inferred.append(call[1].name) or infer_results(*call)
    )
    model = Calls(lambda self, x: torch.stack([x[step].t().exp() for step in range(6)]))

    graph = capture(model, (torch.empty(6, 3, 5, device="meta"),), {}, shape_only=True).graph

    assert [node["self"].offset for node in graph.nodes[:6]] == [step * 3 * 5 for step in range(6)]
    assert inferred.count("aten.exp") == 1
