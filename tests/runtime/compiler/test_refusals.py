"""AWS's table of refused operators, with a near miss that it accepts beside each."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional

from helpers import Calls, graph_of, mlp, profiled, tables_of
from neuronscope.runtime.compiler.training.loss import with_loss
from neuronscope.runtime.frontends.pytorch.call import capture

TRN1, TRN2, TRN3 = "trn1.2xlarge", "trn2.3xlarge", "trn3.gen1-ultraserver"


def tables_for(function, instance=TRN1):
    """`function` takes a matrix of floats and one of 64-bit indices."""
    inputs = torch.randn(8, 8), torch.randint(0, 8, (8, 8))
    return tables_of(graph_of(Calls(lambda _, x, ids: function(x, ids)), *inputs), instance=instance)


def warnings_of(tables):
    return [note.text for note in tables.record.notes if note.is_warning]


def transposed(x, **settings):
    return functional.conv_transpose1d(x[None], x[..., None].expand(8, 8, 2), **settings)


@pytest.mark.parametrize(
    ("code", "function"),
    [
        ("EVRF001", lambda x, _: torch.linalg.solve_triangular(x, x, upper=True)),
        ("EVRF004", lambda x, _: torch.complex(x, x).abs()),
        ("EMOD025", lambda x, _: x.nonzero()),
        ("EVRF005", lambda x, _: x.to(torch.float8_e4m3fnuz).float()),
        ("EVRF051", lambda x, _: x.to(torch.float8_e4m3fn).float()),
        ("EVRF010", lambda x, _: transposed(x, stride=2, dilation=2)),
        ("EVRF013", lambda _, ids: ids.topk(2).values),
        ("EVRF016", lambda _, ids: ids.scatter_add(0, ids, ids)),
        ("EVRF016", lambda x, ids: (x > 0).scatter_reduce(0, ids, x > 1, "amax")),
        ("EVRF016", lambda _, ids: ids.clone().index_add_(0, ids[0], ids)),
        ("EVRF016", lambda _, ids: ids.index_put((ids[0],), ids, accumulate=True)),
        ("EVRF017/EVRF018", lambda x, _: functional.max_pool2d(x[None], 2, dilation=(1, 2))),
        ("EVRF022", lambda _, ids: ids.to(torch.int8) >> 1),
        ("EVRF022", lambda _, ids: torch.bitwise_right_shift(ids, 1)),
        ("EVRF035", lambda _, ids: ids @ ids),
        ("EVRF035", lambda _, ids: torch.einsum("ab,bc->ac", ids.int(), ids.int())),
        ("EVRF029", lambda x, _: x.argsort()),
    ],
)
def test_a_refusal_gives_its_code_and_says_that_aws_fails(code, function):
    tables = tables_for(function, TRN2)

    (warning,) = warnings_of(tables)
    assert f"({code}: " in warning
    assert "fails to compile, unless partitioning is asked for" in warning
    assert set(tables.support.unsupported["code"]) == {code}


@pytest.mark.parametrize(
    ("instance", "function"),
    [
        (TRN2, lambda x, _: torch.inverse(x)),
        (TRN2, lambda x, _: x.to(torch.float8_e5m2).float()),
        (TRN3, lambda x, _: x.to(torch.float8_e4m3fn).float()),
        (TRN2, lambda x, _: transposed(x, stride=2).sum() + transposed(x, dilation=2).sum()),
        (TRN2, lambda x, _: functional.conv1d(x[None], x[..., None].expand(8, 8, 2), stride=2, dilation=2)),
        (TRN2, lambda x, _: x.topk(2).indices),
        (TRN2, lambda x, _: (x > 0).cumsum(-1)),
        (TRN2, lambda x, ids: x.scatter_add(0, ids, x).index_add(0, ids[0], x)),
        (TRN2, lambda _, ids: ids.scatter(0, ids, 1).index_put((ids[0],), ids)),
        (TRN2, lambda x, _: functional.max_pool2d(x[None], 2)),
        (TRN2, lambda _, ids: (ids.int() >> 1) + (ids.byte() >> 4) + (ids << 1)),
        (TRN2, lambda _, ids: ids.char() @ ids.char() + ids * ids),
        (TRN1, lambda x, _: x.sort().values),
    ],
)
def test_what_aws_accepts_stays_on_the_device(instance, function):
    tables = tables_for(function, instance)

    assert (tables.support.share, warnings_of(tables), tables.summary.unmodelled_ops) == (1, [], [])


@pytest.mark.parametrize(
    "options",
    [
        {"auto_cast": "all", "auto_cast_type": "fp8_e4m3"},
        {"auto_cast": "matmult", "auto_cast_type": "fp8_e4m3", "tp": 2},
        {"quantize": "fp8", "quantize_activations": True, "tp": 2},
    ],
)
def test_the_compilers_own_fp8_is_not_pytorchs(options):
    tables = profiled(mlp(), torch.randn(4, 64), instance=TRN2, **options)

    assert (tables.support.share, warnings_of(tables)) == (1, [])


def test_fp8_weights_that_are_widened_on_loading_are_still_named():
    weight = nn.Parameter(torch.ones(8, 8).to(torch.float8_e4m3fn), requires_grad=False)
    model = Calls(lambda self, x: x @ self.weight.float(), weight=weight)

    (warning,) = warnings_of(profiled(model, torch.randn(4, 8), instance=TRN1))
    assert "EVRF051" in warning


def test_only_the_sort_that_routes_to_experts_is_spared_on_trn2():
    def experts(self, x, ids):
        by_expert, order = ids.sort()
        offsets = (by_expert[:, None] <= torch.arange(2)).sum(0).int()
        return torch._grouped_mm(x[order], self.weight, offsets)

    layer = Calls(experts, weight=nn.Parameter(torch.randn(2, 16, 16).bfloat16()))
    model = Calls(lambda self, x, ids: self.layer(x, ids).sort().values, layer=layer)
    tables = profiled(model, torch.randn(4, 16).bfloat16(), torch.tensor([1, 0, 1, 0]), instance=TRN2)

    sorts = tables.ops[tables.ops["op"] == "aten.sort"]
    assert list(sorts["host_reason"].notna()) == [False, True]
    assert any("groups tokens by expert" in note.text for note in tables.record.notes)


def test_inf1_is_not_given_the_newer_compilers_codes():
    tables = tables_for(lambda _, ids: ids.topk(2).values, "inf1.xlarge")

    assert (tables.support.share, warnings_of(tables)) == (0, [])


def test_training_refuses_the_input_gradient_of_a_strided_and_dilated_convolution():
    layers = nn.Sequential(*(nn.Conv1d(4, 4, 2, stride=2, dilation=2) for _ in range(2)))
    graph = capture(layers, (torch.randn(1, 4, 32),), {}, trains=True).graph
    training = with_loss(replace(graph, workload=replace(graph.workload, phase="train")))

    # The first layer's input needs no gradient.
    assert list(tables_of(training).support.unsupported[["module", "code"]].itertuples(index=False)) == [
        ("1", "EVRF010")
    ]
