"""No work vanishes, however a result leaves the model, and no weight does, whatever the model does to it."""

import copy

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn.utils import parametrizations, rnn

import neuronscope
from helpers import Calls, graph_of, only_row, op_names, profiled, tables_of
from neuronscope.runtime.compiler.training.loss import with_loss
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.traces.errors import CaptureError

LAYER_FLOPS = 2 * 3 * 8 * 8
LABELS = "abcdefgh"


def two_layers(function):
    return Calls(function, first=nn.Linear(8, 8), second=nn.Linear(8, 8)).eval().requires_grad_(False)


LEAVES = {
    "tolist": lambda y: y.tolist(),
    "numpy": lambda y: y.cpu().numpy(),
    "asarray": lambda y: np.asarray(y).sum(),
    "item": lambda y: y.sum().item(),
    "float": lambda y: float(y[0, 0]),
    "bool": lambda y: bool(y.sum() > 0),
    "text": str,
    "format": lambda y: f"{y} {y[0, 0]:.2f}",
    "labels": lambda y: [LABELS[index] for index in y.argmax(-1)],
    "nothing": lambda y: None,
}


@pytest.mark.parametrize("leave", LEAVES.values(), ids=LEAVES)
def test_whatever_the_host_reads_is_an_output(leave):
    model = two_layers(lambda self, x: leave(self.second(self.first(x))))
    x, other = torch.randn(2, 3, 8)
    compiled = neuronscope.trace(model, x)
    compiled.save("model.nsprog")
    with neuronscope.profile() as run:
        model(x)
    tables = tables_of(graph_of(model, x))

    assert tables.record.model_flops == run.summary.model_flops == 2 * LAYER_FLOPS
    assert tables_of(graph_of(model, x), tp=2).record.model_flops == 2 * LAYER_FLOPS
    assert tables.record.output_copy_ns > 0
    assert tables.ops["host_reason"].isna().all()
    np.testing.assert_equal(compiled(other), model(other))
    np.testing.assert_equal(neuronscope.load_program("model.nsprog")(x), model(x))


@pytest.mark.parametrize("shape_only", [False, True])
def test_a_result_that_is_printed_or_kept_in_an_attribute_is_computed(shape_only):
    def keeps(self, x):
        self.kept = [self.second(x)]
        return self.first(x)

    def prints(self, x):
        hidden = self.first(x)
        print(self.second(hidden))
        return hidden

    for function in keeps, prints:
        graph = graph_of(two_layers(function), torch.randn(3, 8), shape_only=shape_only)
        assert tables_of(graph).record.model_flops == 2 * LAYER_FLOPS


@pytest.mark.parametrize("how", ["tolist", "numpy", "item", "text", "labels", "nothing"])
def test_a_shape_only_run_times_a_result_that_is_read_at_the_end_and_makes_up_no_values(how):
    model = two_layers(lambda self, x: LEAVES[how](self.second(self.first(x))))
    x = torch.randn(3, 8)
    real, shapes = tables_of(graph_of(model, x)).record, profiled(model, x).record

    assert (shapes.model_flops, shapes.latency_ns) == (2 * LAYER_FLOPS, real.latency_ns)
    if how != "text":
        assert neuronscope.trace(model, x, shape_only=True)(x) is None


def _through_numpy(self, x):
    return self.second(torch.from_numpy(np.tanh(self.first(x).numpy())).relu())


def _in_place_in_numpy(self, x):
    hidden = self.first(x)
    array = hidden.numpy()
    array *= 2
    return self.second(hidden.relu())


@pytest.mark.parametrize("function", [_through_numpy, _in_place_in_numpy])
def test_a_detour_through_numpy_is_a_trip_to_the_host(function):
    model = two_layers(function)
    x, other = torch.randn(2, 3, 8)
    tables = tables_of(graph_of(model, x))
    spans = tables.intervals.query("lane == 'host'")
    compiled = neuronscope.trace(model, x)
    with neuronscope.profile() as run:
        model(x)

    assert tables.record.model_flops == run.summary.model_flops == 2 * LAYER_FLOPS
    assert "aten.relu" in op_names(tables)
    assert sorted(spans.query("activity != 'compute'")["activity"]) == ["copy to device", "copy to host", "launch"]
    assert tables.record.error_band is None
    with pytest.raises(CaptureError, match="real weights"):
        profiled(model, x)
    for given in x, other, x:
        torch.testing.assert_close(compiled(given), model(given))


def test_a_read_that_rounding_changes_gives_the_eager_result_and_says_so():
    model = two_layers(_through_numpy)
    x = torch.randn(3, 8)

    with pytest.warns(UserWarning, match="eager PyTorch's"):
        torch.testing.assert_close(neuronscope.trace(model, x, auto_cast="all")(x), model(x))


def test_a_check_is_free_but_a_gate_is_not():
    def checks(self, x, mask):
        hidden = self.first(x)
        assert mask.sum().item() == 3
        assert not hidden.isnan().any()
        return self.second(hidden)

    gated = two_layers(lambda self, x: self.second(x) if self.first(x).abs().sum() > 0 else x)
    x = torch.randn(3, 8)

    assert op_names(tables_of(graph_of(two_layers(checks), x, torch.ones(3).long()))) == ["aten.linear"] * 2
    assert tables_of(graph_of(gated, x)).record.model_flops == 2 * LAYER_FLOPS


def test_an_empty_program_has_no_error_band():
    assert profiled(lambda x: x, torch.ones(3, 8)).record.error_band is None


def test_max_norm_touches_only_the_rows_that_are_looked_up():
    tables = profiled(nn.Embedding(1000, 16, max_norm=1.0), torch.arange(12)[None])

    assert (tables.record.parameters, tables.record.weight_bytes) == (16_000, 64_000)
    assert only_row(tables, "aten.embedding_renorm_").hbm_bytes == 2 * 12 * 16 * 4 + 12 * 8


def _with_hook(edit):
    def hook(layer, _):
        edit(layer.weight)

    layer = nn.Linear(8, 8)
    layer.register_forward_pre_hook(hook)
    return layer


NORMALIZED = {
    "spectral hook": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "spectral": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "clamp": lambda: _with_hook(lambda weight: weight.data.clamp_(-0.1, 0.1)),
    "renorm": lambda: _with_hook(lambda weight: setattr(weight, "data", weight.data.renorm(2, 0, 0.1))),
}


@pytest.mark.parametrize("build", NORMALIZED.values(), ids=NORMALIZED)
def test_work_on_weights_alone_folds_and_keeps_the_parameters(build):
    model = build().eval()
    x = torch.randn(3, 8)
    tables = profiled(model, x)
    compiled = neuronscope.trace(model, x, tp=2)
    parameters = sum(weight.numel() for weight in model.parameters())

    assert op_names(tables) == ["aten.linear"]
    assert (tables.record.parameters, tables.record.weight_bytes) == (parameters, 4 * parameters)
    for result in compiled(x), compiled(x):
        torch.testing.assert_close(result, model(x))


def test_a_weight_that_changes_with_every_call_does_not_fold():
    model = _with_hook(lambda weight: weight.data.mul_(0.5))
    x = torch.randn(3, 8)
    compiled = neuronscope.trace(copy.deepcopy(model), x)

    assert profiled(model, x).record.parameters == 8 * 8 + 8
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))


def test_a_weight_that_is_clamped_is_still_trained():
    model = nn.Sequential(NORMALIZED["clamp"](), nn.Linear(8, 8))
    graph = capture(model, (torch.randn(3, 8),), {}, trains=True).graph
    graph = with_loss(replace(graph, workload=replace(graph.workload, phase="train")))

    # Both layers run forward and get a weight's gradient, and the second also gives its input's.
    assert tables_of(graph).record.model_flops == 5 * LAYER_FLOPS


@pytest.mark.parametrize("layer", [nn.GRU(8, 16), nn.LSTM(8, 16, bidirectional=True)])
def test_constant_lengths_survive_a_shape_only_run(layer):
    def run(self, x):
        packed, _ = self.layer(rnn.pack_padded_sequence(self.first(x), [3, 5, 1], enforce_sorted=False))
        return rnn.pad_packed_sequence(packed)[0]

    model = Calls(run, first=nn.Linear(8, 8), layer=layer)
    x = torch.randn(5, 3, 8)
    real, shapes = tables_of(graph_of(model, x)).record, profiled(model, x).record

    assert (shapes.model_flops, shapes.device_ns) == (real.model_flops, real.device_ns)


def test_an_input_that_only_passes_through_is_not_copied():
    x, large = torch.randn(3, 8), torch.randn(512, 512)

    def copies_ns(function):
        record = tables_of(graph_of(two_layers(function), x, large.clone())).record
        return record.input_copy_ns, record.output_copy_ns

    plain = tables_of(graph_of(two_layers(lambda self, x: self.first(x)), x)).record
    sent_ns, returned_ns = copies_ns(lambda self, x, large: (self.first(x), large.relu_()))

    assert copies_ns(lambda self, x, large: (self.first(x), large)) == (plain.input_copy_ns, plain.output_copy_ns)
    assert sent_ns == returned_ns > 1000 * plain.input_copy_ns  # A megabyte each way, beside 96 bytes.
