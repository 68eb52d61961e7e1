import dataclasses
import inspect
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import neuronscope
from helpers import Calls, graph_of, meta, mlp, op_names, profiled
from neuronscope.runtime.frontends.models.loader import capture_source, find_source
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import CaptureError, GuardError, InputError
from zoo import write_config

POSITIVE, NEGATIVE = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-4.0, 0.0, -6.0])

READS_A_VALUE = {
    "branch": lambda x: x * 2 if x.sum() > 0 else x - 1,
    "item": lambda x: x * x.max().item(),
    "tolist": lambda x: x + x.tolist()[0],
    "numpy": lambda x: x + torch.from_numpy(x.numpy() * 2),
    "asarray": lambda x: x + float(np.asarray(x).sum()),
    "float": lambda x: x + float(x[0]),
    "equal": lambda x: x + torch.equal(x, POSITIVE),
    "allclose": lambda x: x + torch.allclose(x, POSITIVE),
    "tensor of tensors": lambda x: torch.tensor([x[1], x[0]]),
    "legacy constructor": lambda x: torch.Tensor([x[1], x[0]]),
    "slice bound": lambda x: x[: (x > 0).sum()] + 1,
    "length of a selection": lambda x: x / max(len(x[x > 0]), 1),
    "count of values": lambda x: x + (x > 0).nonzero().shape[0],
    "mask": lambda x: x[x > 0],
    "split points": lambda x: torch.tensor_split(x, (x[:1] > 0).long() + 1)[0] + 1,
    "cond": lambda x: torch.cond(x.sum() > 0, lambda y: y * 2, lambda y: y - 1, (x,)),
}


@pytest.mark.parametrize("function", READS_A_VALUE.values(), ids=READS_A_VALUE)
def test_another_value_is_captured_again_or_refused(function):
    compiled = neuronscope.trace(function, POSITIVE)
    compiled.save("model.nsprog")
    stored = neuronscope.load_program("model.nsprog")

    for given in NEGATIVE, POSITIVE, NEGATIVE:
        torch.testing.assert_close(compiled(given), function(given))
    torch.testing.assert_close(stored(POSITIVE), function(POSITIVE))
    with pytest.raises(GuardError, match=r"test_capture\.py:\d+"):
        stored(NEGATIVE)


def test_packed_sequences_are_guarded_by_their_lengths():
    def run(self, x, lengths):
        packed, _ = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths))
        return nn.utils.rnn.pad_packed_sequence(packed)[0]

    model = Calls(run, lstm=nn.LSTM(3, 4))
    x = torch.randn(5, 3, 3)
    compiled = neuronscope.trace(model, (x, torch.tensor([5, 3, 1])))

    torch.testing.assert_close(compiled(x, torch.tensor([5, 2, 2])), model(x, torch.tensor([5, 2, 2])))


def test_a_guard_takes_no_device_time():
    assert op_names(profiled(READS_A_VALUE["branch"], POSITIVE)) == ["aten.mul"]


def test_shape_only_refuses_a_value_it_lacks_and_names_the_line():
    model = Calls(lambda self, x: x if self.layer(x).sum() > 0 else -x, layer=nn.Linear(3, 3))

    with pytest.raises(CaptureError, match=r"test_capture\.py:\d+.*real weights"):
        graph_of(model, POSITIVE, shape_only=True)


def test_shape_only_knows_that_a_real_tensor_was_overwritten():
    def run(self, x):
        slots = torch.zeros(3)
        slots[:] = self.layer(x)
        return slots.tolist()

    with pytest.raises(CaptureError, match="no values"):
        graph_of(Calls(run, layer=nn.Linear(3, 3)), POSITIVE, shape_only=True)


def test_shape_only_checks_positions_against_the_table():
    with pytest.raises(CaptureError, match="row 1,024 of a table that has 1,024"):
        graph_of(nn.Embedding(1024, 8), torch.arange(1025), shape_only=True)


def test_shape_only_allocates_no_weights(tmp_path):
    """The weights of this model would take more than eight terabytes."""
    write_config(tmp_path, "llama", hidden_size=2**20, intermediate_size=8, num_hidden_layers=1, vocab_size=8)

    graph = capture_source(find_source(Request(model=str(tmp_path), seq=4)), shape_only=True).graph

    assert sum(buffer.size_bytes for buffer in graph.buffers if buffer.kind == "parameter") > 8e12


def test_a_shape_only_model_returns_meta_tensors():
    assert neuronscope.trace(mlp(), torch.randn(3, 64), shape_only=True)(torch.randn(3, 64)).is_meta


@torch.library.custom_op("scopetest::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_a_custom_operator_runs_and_is_listed_but_needs_a_shape_function_without_weights():
    compiled = neuronscope.trace(double, POSITIVE)
    with neuronscope.profile() as run:
        torch.testing.assert_close(compiled(NEGATIVE), NEGATIVE * 2)

    assert run.summary.unmodelled_ops == ["scopetest.double"]
    with pytest.raises(CaptureError, match="register_fake"):
        graph_of(double, meta(3))


def test_each_operator_keeps_its_module_and_line():
    def run(self, x):
        return self.inner(x) + 1

    line = inspect.getsourcelines(run)[1] + 1

    nodes = graph_of(Calls(run, inner=mlp()), torch.randn(64)).nodes

    assert [node.module for node in nodes] == ["inner.0", "inner.1", "inner.2", ""]
    assert {node.source for node in nodes} == {f"{__file__}:{line}"}


def test_pytorch_layers_alone_give_their_own_line():
    assert graph_of(mlp(), torch.randn(64)).nodes[0].source.startswith("torch/nn/modules/linear.py:")


Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    label: str


def test_the_output_structure_is_kept():
    def run(x):
        return {"pair": Pair(x - 1, x + 1), "list": [x, None, 3], 7: Result(x * 2, "twice"), "max": x.max(0)}

    compiled = neuronscope.trace(run, POSITIVE)
    compiled.save("model.nsprog")

    for output in compiled(NEGATIVE), neuronscope.load_program("model.nsprog")(NEGATIVE):
        assert output["pair"].high.tolist() == [-3, 1, -5]
        assert output["list"][1:] == [None, 3]
        assert (output[7].value.tolist(), output[7].label) == ([-8, 0, -12], "twice")
        assert output["max"][1] == 1
    assert type(compiled(NEGATIVE)[7]) is Result
    assert compiled(NEGATIVE)["max"].indices == 1


def test_another_shape_or_type_names_both():
    compiled = neuronscope.trace(mlp(), torch.randn(3, 64))

    with pytest.raises(InputError, match=r"\[3, 64\].*\[5, 64\]"):
        compiled(torch.randn(5, 64))
    with pytest.raises(InputError, match=r"fp32.*bf16"):
        compiled(torch.randn(3, 64).bfloat16())


def test_arguments_may_come_by_name_in_any_order_but_python_values_are_fixed():
    compiled = neuronscope.trace(lambda a, b, scale: (a - b) * scale, (POSITIVE, NEGATIVE, 2))

    assert compiled(scale=2, b=POSITIVE, a=NEGATIVE).tolist() == [-10, -4, -18]
    with pytest.raises(InputError, match="scale as 2, but this call has 3"):
        compiled(POSITIVE, NEGATIVE, 3)
    with pytest.raises(InputError, match=r"\(a, b, scale\), but this call has \(a, b\)"):
        compiled(POSITIVE, NEGATIVE)


def test_one_tensor_passed_twice_is_two_inputs():
    assert neuronscope.trace(torch.sub, (POSITIVE, POSITIVE))(POSITIVE, NEGATIVE).tolist() == [5, 2, 9]


def _writes_through_views(x):
    y = torch.zeros(4, 6)
    y[1:3] = x[:2]
    y.t()[2].mul_(3)
    literal = torch.tensor([1.0])
    literal += x[0, 0]
    return y + literal


def _uses_out(x):
    return torch.add(x, 1, out=torch.empty(0)) * 2


@pytest.mark.parametrize(
    "function",
    [
        _writes_through_views,
        _uses_out,
        lambda x: (x + 1).unsqueeze_(0).transpose_(1, 2) * 2,
        lambda x: x.data * 2,
        lambda x: (x * 2).view(torch.int32) >> 23,
        lambda x: torch.view_as_real(torch.view_as_complex(x.reshape(4, 3, 2)).conj() * 1j),
        lambda x: x.masked_fill(x > 0, float("-inf")).exp(),
        lambda x: x.view(-1)[::5].flip(0),
        lambda x: torch.cat([torch.tensor([]), x]),
        lambda x: x,
    ],
)
def test_aliasing_and_odd_arguments_replay_exactly_on_any_layout(function):
    neuronscope.trace(function, torch.randn(4, 6)).save("model.nsprog")
    compiled = neuronscope.load_program("model.nsprog")

    for x in torch.randn(4, 6), torch.randn(6, 4).t(), torch.randn(6, 6)[2:]:
        torch.testing.assert_close(compiled(x), function(x.contiguous()))


def test_an_input_that_the_model_updates_is_updated_by_calls_and_not_by_tracing():
    example, given = torch.ones(2, 3), torch.ones(3, 2).t()

    neuronscope.trace(lambda x: x.add_(1) * 2, example)(given)

    assert example.eq(1).all()
    assert given.eq(2).all()


def _add_in_place(self, x):
    return self.total.add_(x) * 1


def _rebind(self, x):
    self.total = self.total + x
    return self.total


def _assign_data(self, x):
    self.total.data = self.total + x
    return self.total * 1


@pytest.mark.parametrize("step", [_add_in_place, _rebind, _assign_data])
def test_state_carries_from_call_to_call_and_the_model_is_untouched(step):
    model = Calls(step, total=nn.Buffer(torch.zeros(3)))
    compiled = neuronscope.trace(model, POSITIVE)

    assert [compiled(POSITIVE).tolist() for _ in range(2)] == [[1, 2, 3], [2, 4, 6]]
    assert model.total.eq(0).all()


def test_a_python_counter_cannot_be_followed_and_says_so():
    def step(self, x):
        self.steps += 1
        return x * self.steps

    with pytest.warns(UserWarning, match="Python attribute steps"):
        neuronscope.trace(Calls(step, steps=0), POSITIVE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module():
    model = mlp()
    x = torch.randn(3, 64)

    torch.testing.assert_close(neuronscope.trace(torch.jit.script(model), torch.randn(3, 64))(x), model(x))


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (nn.LSTM(10, 20), 3),
        (nn.LSTM(10, 20, batch_first=True), 5),
        (nn.TransformerEncoderLayer(10, 2, 8).eval(), 3),
        (nn.TransformerEncoderLayer(10, 2, 8, batch_first=True).eval(), 5),
    ],
)
def test_the_batch_is_found_where_time_comes_first(model, batch):
    assert graph_of(model, torch.randn(5, 3, 10)).workload.batch == batch


def test_changed_weights_reach_what_was_folded_from_them():
    model = Calls(lambda self, x: x * self.weight.exp(), weight=nn.Parameter(torch.zeros(3)))
    compiled = neuronscope.trace(model, POSITIVE)
    compiled(POSITIVE)

    with torch.no_grad():
        model.weight += 1

    torch.testing.assert_close(compiled(POSITIVE), POSITIVE * torch.e)


def test_random_operators_stay_random():
    compiled = neuronscope.trace(lambda x: x + torch.randn(3), POSITIVE)

    assert not torch.equal(compiled(POSITIVE), compiled(POSITIVE))


def test_lazy_layers_are_initialised_first():
    model = nn.LazyLinear(2)

    torch.testing.assert_close(neuronscope.trace(model, POSITIVE)(NEGATIVE), model(NEGATIVE))


def test_a_failing_model_leaves_pytorch_as_it_was():
    call = nn.Module.__call__

    with pytest.raises(CaptureError, match="failed on its example inputs"):
        neuronscope.trace(mlp(), POSITIVE)

    assert nn.Module.__call__ is call
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.is_grad_enabled()


def test_shape_only_takes_checks_for_nan_to_find_none_and_keeps_large_masks():
    def forward(self, x):
        y = self.layer(x)
        mask = torch.zeros(512, 512)
        if not torch.isfinite(y).all() or (y.isnan() | y.isinf()).any() or mask.any():
            return y.exp()
        return y.tanh()

    graph = graph_of(Calls(forward, layer=nn.Linear(4, 4)), torch.ones(2, 4), shape_only=True)

    assert graph.nodes[-1].op == "aten.tanh"
