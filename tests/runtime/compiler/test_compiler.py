import pytest
import torch
from torch import nn

import neuronscope
from helpers import Calls, meta, mlp, only_row, op_names, profiled
from neuronscope.traces.units import MIB


def test_dead_code_is_dropped():
    assert op_names(profiled(lambda x: (x @ x, x.tanh())[1], torch.randn(4, 4))) == ["aten.tanh"]


def test_constants_are_folded():
    model = Calls(lambda self, x: x + self.table.exp() * torch.arange(4), table=nn.Parameter(torch.randn(4)))

    assert op_names(profiled(model, torch.randn(4))) == ["aten.add"]


def test_a_constant_far_larger_than_its_sources_is_computed():
    assert "aten.tril" in op_names(profiled(lambda x: x * torch.ones(4096, 4096).tril(), meta(4096, 4096)))


def _with_statistics(norm):
    for tensor in norm.running_mean, norm.running_var, *norm.parameters():
        tensor.data.uniform_(0.5, 2)
    return norm


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "is_folded"),
    [
        (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), (2, 3, 6, 6), True),
        (nn.Conv1d(4, 4, 3, groups=2, bias=False), nn.BatchNorm1d(4, affine=False), (2, 4, 6), True),
        (nn.Linear(3, 4), nn.BatchNorm1d(4), (2, 3), True),
        (nn.Linear(3, 4), nn.BatchNorm1d(4), (2, 4, 3), False),  # Its channels are not the layer's features.
        (nn.ConvTranspose2d(4, 4, 2), nn.BatchNorm2d(4), (2, 4, 3, 3), False),
    ],
)
def test_batch_norm_folding(layer, norm, shape, is_folded):
    model, x = nn.Sequential(layer, _with_statistics(norm)).eval(), torch.randn(shape)

    assert ("aten.batch_norm" not in op_names(profiled(model, x))) == is_folded
    torch.testing.assert_close(neuronscope.trace(model, torch.randn(shape))(x), model(x))


def _as_keras_writes_it(self, x):
    y = self.conv(x.movedim(-1, 1)).movedim(1, -1)
    return (y + self.a).sub(self.b).mul_(self.c.rsqrt()).add_(self.d)


@pytest.mark.parametrize(
    ("forward", "ops"),
    [
        (_as_keras_writes_it, "convolution"),
        (lambda self, x: self.conv(x) * self.a[:, None] + self.b[:, None], "convolution"),
        (lambda self, x: (x @ self.matrix - self.a) * self.b + self.c + self.d, "linear add"),
        (lambda self, x: self.conv(x) * self.a + self.b, "convolution mul add"),  # These vary along the positions.
        (lambda self, x: (y := x @ self.matrix) * self.a + self.b + y, "matmul mul add add"),
        (lambda self, x: ((y := x @ self.matrix * self.a) + self.b) * y, "matmul mul add mul"),
        (lambda self, x: (self.a - x @ self.matrix) * self.b + self.c, "matmul sub mul add"),
        (lambda self, x: x @ self.matrix * self.a + x, "matmul mul add"),
    ],
)
def test_a_written_out_batch_norm_folds_too(forward, ops):
    vectors = {name: nn.Parameter(torch.rand(4) + 1) for name in "abcd"}
    conv = nn.Conv1d(4, 4, 3, padding=1, bias=False)
    model, x = Calls(forward, conv=conv, matrix=nn.Parameter(torch.randn(4, 4)), **vectors), torch.randn(2, 4, 4)

    assert op_names(profiled(model, x)) == [f"aten.{op}" for op in ops.split()]
    torch.testing.assert_close(neuronscope.trace(model, torch.randn(2, 4, 4))(x), model(x))


def test_a_batch_norm_stays_when_its_input_is_needed_elsewhere():
    model = Calls(
        lambda self, x: (y := self.conv(x)) + self.norm(y),
        conv=nn.Conv1d(2, 2, 1),
        norm=_with_statistics(nn.BatchNorm1d(2)),
    ).eval()
    x = torch.randn(1, 2, 5)

    torch.testing.assert_close(neuronscope.trace(model, x)(x), model(x))


def test_matmult_rounds_the_operands_and_keeps_the_sums():
    layer, x = nn.Linear(64, 8), torch.randn(3, 64)

    expected = x.bfloat16().float() @ layer.weight.bfloat16().float().t() + layer.bias

    torch.testing.assert_close(neuronscope.trace(layer, x, auto_cast="matmult")(x), expected)
    assert profiled(layer, x, auto_cast="matmult").summary.weight_bytes == 64 * 8 * 2 + 8 * 4


def test_only_all_casts_the_other_operators():
    x = torch.tensor([1.001])

    assert neuronscope.trace(lambda x: x + 0, x, auto_cast="matmult")(x) == x
    assert neuronscope.trace(lambda x: x + 0, x, auto_cast="all")(x) == 1


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("tf32", 1 + 2**-10 + 2**-12, 1 + 2**-10),
        ("fp16", 70_000.0, float("inf")),
        ("fp8_e4m3", 230.0, 224.0),
        ("fp8_e4m3", 300.0, float("nan")),  # PyTorch's e4m3 reaches 448; this chip's ends at 240.
    ],
)
def test_each_cast_type_has_the_chips_range(dtype, value, expected):
    x, one = torch.tensor([[value]]), torch.ones(1, 1)

    result = neuronscope.trace(torch.mm, (x, one), auto_cast="matmult", auto_cast_type=dtype)(x, one)

    torch.testing.assert_close(result, torch.tensor([[expected]]), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_mask_of_the_lowest_value_stays_finite(dtype):
    lowest = torch.finfo(torch.float32).min
    x = torch.zeros(2)

    def masked(x):
        return x.masked_fill(x == 0, lowest).softmax(-1), (x + torch.full((2,), lowest)).softmax(-1)

    results = neuronscope.trace(masked, x, auto_cast="all", auto_cast_type=dtype)(x)

    assert [result.tolist() for result in results] == [[0.5, 0.5], [0.5, 0.5]]


def test_a_value_is_cast_again_after_it_changes():
    def run(x):
        y = x + 0
        first = y @ y
        y.mul_(2)
        return first, y @ y

    first, second = neuronscope.trace(run, torch.eye(2), auto_cast="matmult")(torch.eye(2))

    assert (first[0, 0], second[0, 0]) == (1, 4)


def test_fusion_keeps_intermediates_out_of_memory():
    x = meta(64 * MIB)
    fused, unfused = (profiled(lambda x: (x * 2).tanh() + 1, x, fusion=fusion) for fusion in (True, False))

    assert list(fused.ops["kernel"])[:3] == [0, 0, 0]
    assert fused.summary.hbm_bytes == 2 * x.nbytes
    assert unfused.summary.hbm_bytes > 2.5 * fused.summary.hbm_bytes


def test_a_kernel_has_one_matmul_and_its_epilogue():
    assert list(profiled(mlp(), torch.randn(3, 64)).ops["kernel"])[:3] == [0, 0, 1]


def test_a_long_reduction_ends_its_kernel():
    short, long = (profiled(lambda x: x / x.sum(-1, keepdim=True), meta(4, length)) for length in (1024, 2**20))

    assert only_row(short, "aten.div").kernel == 0
    assert only_row(long, "aten.div").kernel == 1


def test_memory_is_reused_once_a_tensor_is_dead():
    x = meta(64 * MIB)

    def chain(length):
        return profiled(nn.Sequential(*[nn.Tanh()] * length), x, fusion=False).summary.peak_memory_bytes

    assert chain(4) == chain(40)
    assert 3 * x.nbytes < chain(40) <= 4 * x.nbytes  # Input, output, and two intermediates at a time.
