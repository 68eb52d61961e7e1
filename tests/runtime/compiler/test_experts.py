"""Mixtures of experts: `--ep`, Neuron's static shapes, experts written as dense products, and complex products."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import neuronscope
from helpers import Calls, graph_of, profiled, tables_of
from neuronscope.profiler.running.fit import check_fits
from neuronscope.runtime.frontends.models.loader import capture_source, find_source
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.ir.mesh import Group, group_along
from neuronscope.runtime.options import parse_options
from neuronscope.traces.errors import DoesNotFitError, InputError
from zoo import write_config, write_model

INSTANCE = "trn1.32xlarge"
WIDTH, INNER = 32, 48
EXPERT_WEIGHTS = 3 * WIDTH * INNER


def shapes_of(folder, name="mixtral", changes=None, **request):
    write_config(folder, name, num_hidden_layers=1, **changes or {})
    return capture_source(find_source(Request(model=str(folder), **request)), shape_only=True).graph


def expert_rows(tables):
    return tables.ops[tables.ops["op"].isin(["aten._grouped_mm", "neuronscope.expert_shard"])]


def notes_of(tables):
    return " ".join(note.text for note in tables.record.notes)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_all_ranks_together_give_eager_outputs(tmp_path, name, phase):
    length = {"seq": 5} if phase == "prefill" else {"context": 6}
    request = Request(model=str(write_model(tmp_path, name, num_hidden_layers=1)), phase=phase, batch=3, **length)
    built = find_source(request).build(shape_only=False)
    for parameter in built.model.parameters():  # As initialised, biases are zero and the experts add too little.
        parameter.data.normal_(std=0.2)
    with torch.no_grad():
        expected = trees.flatten(built.model(**copy.deepcopy(built.kwargs)), {})[0]

    for tp, ep in (1, 4), (5, 2), (2, 1):
        compiled = neuronscope.trace(built.model, built.kwargs, instance=INSTANCE, tp=tp, ep=ep)
        outputs = trees.flatten(compiled(**copy.deepcopy(built.kwargs)), {})[0]
        torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)


def test_a_lone_expert_matmul_is_divided_too():
    layer = Calls(lambda self, x, ends: torch._grouped_mm(x, self.weight, ends).cumsum(0))
    layer.weight = nn.Parameter(torch.randn(4, 8, 12))
    inputs = torch.randn(6, 8), torch.tensor([1, 1, 4, 6], dtype=torch.int32)
    options = {"instance": INSTANCE, "tp": 3, "ep": 2}

    torch.testing.assert_close(neuronscope.trace(layer, inputs, **options)(*inputs), layer(*inputs))
    assert "fp32[2, 3, 12]" in expert_rows(profiled(layer, *inputs, **options))["shapes"].item()


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_each_core_holds_a_slice_of_its_own_experts(tmp_path, name):
    graph = shapes_of(tmp_path, name, seq=6)
    whole, split = tables_of(graph), tables_of(graph, instance=INSTANCE, tp=2, ep=4)
    sums = split.ops.query("op == 'neuronscope.all_reduce'")

    assert split.record.ranks == 8
    assert expert_rows(split)["weight_bytes"].sum() == 4 * EXPERT_WEIGHTS * 4 // 8
    assert expert_rows(split)["model_flops"].sum() * 8 == 6 * 2 * 2 * EXPERT_WEIGHTS
    assert split.record.model_flops == whole.record.model_flops
    # The embedding, attention and the experts each add up one row for each token.
    assert list(sums["min_bytes"]) == [2 * 6 * WIDTH * 4] * 3


def test_the_mesh_has_ep_between_tp_and_pp():
    options = parse_options({"tp": 2, "ep": 4, "pp": 3, "dp": 5})

    assert options.cores == 120
    assert [group_along(axis, options) for axis in ("tp", "pp", "dp")] == [Group(8), Group(3, 8), Group(5, 24)]


@pytest.mark.parametrize(
    ("name", "phase", "ep", "message"),
    [
        ("llama", "forward", 2, "no routed experts"),
        ("mixtral", "forward", 3, "does not divide the 4 experts.*1, 2, 4"),
        ("mixtral", "forward", 64, "--ep 64 needs 64 cores"),
    ],
)
def test_an_impossible_degree_is_refused(tmp_path, name, phase, ep, message):
    with pytest.raises(InputError, match=message):
        tables_of(shapes_of(tmp_path, name, seq=4, phase=phase), instance=INSTANCE, ep=ep)


def test_a_model_that_does_not_fit_keeps_its_ep(tmp_path):
    # Four experts of 3 x 4,096 x 300,000 weights take 55 GiB, and a core has 16.
    graph = shapes_of(tmp_path, changes={"hidden_size": 4096, "intermediate_size": 300_000}, seq=2)

    with pytest.raises(DoesNotFitError, match=r"fits is --instance \S+ --tp 2 --ep 2"):
        check_fits(graph, parse_options({"ep": 2}))


@pytest.mark.parametrize(
    ("workload", "ep", "rows", "loaded_experts"),
    [
        ({"phase": "decode", "context": 8, "batch": 3}, 1, 3 * 2, 3 * 2),  # An expert for each choice.
        ({"phase": "decode", "context": 8, "batch": 4}, 1, 4 * 8, 8),  # All experts on all tokens.
        ({"phase": "decode", "context": 8, "batch": 3}, 2, 3 * 4, 4),
        ({"phase": "prefill", "seq": 255}, 1, 255 * 8, 8),
        ({"phase": "prefill", "seq": 600}, 1, (3 + 7) * 512, 3 + 7),  # 1,200 choices fill 3 blocks.
        ({"phase": "prefill", "seq": 600}, 2, (3 + 3) * 512, 3 + 3),
    ],
)
def test_neuron_pads_experts_to_static_shapes(tmp_path, workload, ep, rows, loaded_experts):
    tables = tables_of(shapes_of(tmp_path, changes={"num_local_experts": 8}, **workload), ep=ep)
    experts = expert_rows(tables)
    choices = 2 * workload.get("batch", 1) * workload.get("seq", 1)

    assert experts["flops"].sum() == rows * 2 * EXPERT_WEIGHTS
    assert experts["model_flops"].sum() * ep == choices * 2 * EXPERT_WEIGHTS
    assert experts["weight_bytes"].sum() == loaded_experts * EXPERT_WEIGHTS * 4
    assert ("That wastes" in notes_of(tables)) == (rows * ep > choices)
    assert ("four measured servers" in notes_of(tables)) == (workload["phase"] == "prefill")


def test_every_core_routes_the_whole_width_of_every_block_at_one_dma_engines_rate(tmp_path):
    graph = shapes_of(tmp_path, changes={"num_local_experts": 8, "hidden_size": 4096}, phase="prefill", seq=600)
    routed_bytes = 2 * (3 + 7) * 512 * 4096 * 4  # The rows of 10 blocks go there and back.

    for tp in (2, 8):
        time_s = expert_rows(tables_of(graph, instance=INSTANCE, tp=tp))["time_s"].sum()
        assert time_s == pytest.approx(routed_bytes / 17e9, rel=0.15)


def test_other_cores_pad_nothing(tmp_path):
    tables = tables_of(shapes_of(tmp_path, phase="prefill", seq=600), instance="h100")

    assert expert_rows(tables)["flops"].sum() == 600 * 2 * 2 * EXPERT_WEIGHTS
    assert "four measured servers" not in notes_of(tables)


def dense_experts(scores_of, *, weighs_inputs=False, activation=functional.silu):
    """Apply 5 experts of 8 x 12 and 12 x 8 to all tokens, and weigh them by the scores of each token's best 2."""

    def forward(self, x):
        logits = self.router(x)
        scores = scores_of(logits, *logits.topk(2)).T[..., None]
        if weighs_inputs:
            return (activation((x * scores) @ self.up) @ self.down).sum(0)
        hidden = activation(torch.bmm(x.repeat(5, 1).view(5, -1, 8), self.up) + self.bias[:, None])
        return (torch.bmm(hidden, self.down) * scores).sum(0)

    weights = {"up": torch.randn(5, 8, 12), "down": torch.randn(5, 12, 8), "bias": torch.randn(5, 12)}
    return Calls(forward, router=nn.Linear(8, 5), **{name: nn.Parameter(value) for name, value in weights.items()})


def zeros(logits, best, chosen):
    return torch.zeros_like(logits).scatter(1, chosen, best)


def softmax(logits, best, chosen):
    return torch.full_like(logits, -torch.inf).scatter_(1, chosen, best).softmax(-1)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize(
    ("scores_of", "settings", "experts_per_token"),
    [
        (zeros, {}, 2),
        (softmax, {}, 2),
        (zeros, {"weighs_inputs": True}, 2),
        (zeros, {"weighs_inputs": True, "activation": torch.sigmoid}, 5),  # An input of zero does not give zero.
        (lambda *choice: zeros(*choice).sigmoid(), {}, 5),
        (lambda *choice: zeros(*choice).flip(1), {}, 5),
    ],
)
def test_dense_experts_are_routed_only_if_the_rest_are_zero(tokens, scores_of, settings, experts_per_token):
    model, x = dense_experts(scores_of, **settings), torch.randn(tokens, 8)
    other = torch.randn(tokens, 8)

    assert profiled(model, x).record.model_flops == 2 * tokens * (8 * 5 + experts_per_token * 2 * 8 * 12)
    torch.testing.assert_close(neuronscope.trace(model, x)(other), model(other), atol=1e-4, rtol=1e-4)


def test_llama_4_runs_routed_and_on_the_device(tmp_path):
    tables = tables_of(shapes_of(tmp_path, "llama4_text", phase="prefill", seq=6), instance=INSTANCE, tp=2)

    assert expert_rows(tables)["model_flops"].sum() * 2 == 6 * 2 * EXPERT_WEIGHTS
    assert tables.ops["host_reason"].isna().all()
    assert "→ fp32[1, 2, 6, 8]" in tables.ops.query("op == 'aten.scaled_dot_product_attention'")["shapes"].item()


@pytest.mark.parametrize(
    "function",
    [
        lambda z, angles: z * torch.polar(torch.ones_like(angles), angles),
        lambda z, angles: angles * z * (2 - 3j) * 0.5,
        lambda z, angles: torch.complex(angles, angles[0]).mul_(z[0]) - z[0],
        lambda z, angles: torch.cat([z * z, -z], -1)[torch.tensor([1, 0])],
    ],
)
def test_complex_products_run_as_real_pairs(function):
    model = Calls(lambda _, x, angles: torch.view_as_real(function(torch.view_as_complex(x), angles)))
    inputs = torch.randn(2, 3, 4, 2), torch.randn(3, 4)

    assert tables_of(graph_of(model, *inputs)).ops["host_reason"].isna().all()
    torch.testing.assert_close(neuronscope.trace(model, inputs)(*inputs), model(*inputs))
