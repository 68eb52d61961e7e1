"""Pipelines, sharded state, sequence parallelism, recomputation and master weights."""

import copy
from functools import cache

import pytest
import torch
import transformers
from torch import nn
from training_steps import executed, step_of

from helpers import Calls, only_row, tables_of
from neuronscope.profiler.analysis.aws_summary import emulated_metrics
from neuronscope.profiler.analysis.memory import peak_memory
from neuronscope.profiler.analysis.timeline import step_parts_by_stage
from neuronscope.runtime.emulator.pipelines import UPDATE, Run, forward_only, one_forward_one_backward
from neuronscope.runtime.emulator.tasks import start_times_ns
from neuronscope.traces.errors import InputError
from zoo import add_adapters

TOKENS, WIDTH, LAYERS = 16, 32, 2
EVERYTHING = {"tp": 2, "pp": 2, "dp": 2, "zero": 3, "sequence_parallel": True, "recompute": "full"}


@cache
def language_model(name):
    """Return a model with its own loss, its captured step, and eager PyTorch's loss and gradients."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
    if name == "gpt2":
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    else:
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(**sizes, num_local_experts=4) if name == "mixtral" else None
    inner = transformers.AutoModelForCausalLM.from_config(config or transformers.LlamaConfig(**sizes)).eval()
    if name == "lora":
        add_adapters(inner.requires_grad_(False).model.layers)
    model = Calls(lambda self, ids: self.inner(ids, labels=ids, use_cache=False).loss, inner=inner)
    ids = torch.randint(99, (2, TOKENS // 2))
    step = step_of(model, ids)
    loss = model(ids)
    loss.backward()
    return step, loss.item(), {key: weight.grad for key, weight in model.named_parameters() if weight.requires_grad}


def is_first_slice(found, whole, ranks):
    """Whether a gradient is all of eager PyTorch's, or the first rank's piece of it along some axis."""
    pieces = [piece.flatten() for piece in (whole, *(whole.chunk(ranks, axis)[0] for axis in range(whole.dim())))]
    if whole.dim() == 3:  # A rank stores its experts' gate and up projections apart, so their order differs.
        found, pieces = found.sort().values, [piece.sort().values for piece in pieces]
    tolerance = 1e-4 * float(whole.abs().max()) + 1e-8
    return any(len(piece) == len(found) and found.allclose(piece, atol=tolerance) for piece in pieces)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"tp": 2, "sequence_parallel": True}),
        ("llama", {"recompute": "selective", "attention": "materialized", "zero": 1, "dp": 3}),
        ("llama", EVERYTHING),
        ("gpt2", {"pp": 2, "recompute": "full", "zero": 3, "dp": 3}),  # Its head is its embedding.
        ("lora", EVERYTHING),
        ("mixtral", {"ep": 2, "pp": 2, "sequence_parallel": True, "recompute": "full"}),
    ],
)
def test_every_layout_gives_eager_pytorchs_loss_and_gradients(name, options):
    step, loss, expected = language_model(name)
    (found_loss,), found = executed(step, **options, instance="trn1.32xlarge")

    assert found_loss == pytest.approx(loss, rel=1e-5)
    assert found.keys() == expected.keys()
    assert [key for key in found if not is_first_slice(found[key], expected[key], ranks=2)] == []


def blocks(count, width=256):
    layers = (nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(count))
    return nn.Sequential(*layers)


@cache
def four_blocks(tokens=512, width=256):
    with torch.device("meta"):
        return step_of(blocks(4, width).bfloat16(), torch.ones(tokens, width).bfloat16(), shape_only=True).graph


def trained(graph=None, **options):
    return tables_of(graph or four_blocks(), instance="trn1.32xlarge", **options)


@pytest.mark.parametrize("options", [{"zero": 1, "dp": 3}, {"zero": 3, "dp": 3, "pp": 2, "recompute": "full"}])
def test_sharded_state_trains_as_pytorch_does(options):
    model, x = blocks(2, width=4), torch.randn(6, 4) * 10
    losses, _ = executed(step_of(copy.deepcopy(model), x), steps=3, optimizer="momentum", **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for found in losses:
        loss = model(x).square().mean()
        assert found == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_master_weights_keep_steps_that_are_too_small_for_bf16():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    step = step_of(Calls(lambda self, x: self.layer(x).float().sum(), layer=model), torch.ones(1, 1).bfloat16())

    # Each step is 0.001, and the BF16 number below 1 is 1 - 1/256.
    assert executed(step, steps=5, optimizer="sgd")[0][-1] == 1
    assert executed(step, steps=5, optimizer="sgd", master_weights=True)[0][-1] == 1 - 1 / 256


@pytest.mark.parametrize(
    ("options", "bytes_each"),
    [
        ({}, (2, 2, 4)),
        ({"master_weights": True}, (2, 4, 12)),
        ({"master_weights": True, "zero": 1}, (2, 4, 12 / 4)),
        ({"master_weights": True, "zero": 3}, (2 / 4, 4 / 4, 12 / 4)),
    ],
)
def test_bytes_for_each_parameter(options, bytes_each):
    tables = trained(dp=4, **options)
    kinds = [tables.peak.bytes_by_kind[kind] for kind in ("weights", "gradients", "optimizer state")]

    # With --zero 3 the biases stay whole.
    assert kinds == pytest.approx([tables.record.parameters * each for each in bytes_each], rel=0.01)


def saved_bytes(tables):
    return tables.buffers.query("kind == 'saved activations' and space == 'hbm'")["size_bytes"].sum()


def test_recomputation_trades_memory_for_time_and_adds_no_model_flops():
    none, selective, full = (trained(recompute=policy) for policy in ("none", "selective", "full"))
    row_bytes = 512 * 256 * 2

    # Each block saves its result for the next one, and the two sides of its GELU, which are four times as wide.
    assert [saved_bytes(each) / row_bytes for each in (none, selective, full)] == [4 * 9, 4 * 5, 4 * 1]
    assert 0 == none.step_parts["recomputation"] < selective.step_parts["recomputation"]
    assert full.ops["model_flops"].sum() == full.summary.model_flops == none.summary.model_flops
    assert full.ops["tensor_flops"].sum() - none.ops["tensor_flops"].sum() == 4 * 2 * 512 * 256 * 1024


def test_sequence_parallelism_divides_all_saved_activations_and_gathers_no_logits():
    graph = language_model("llama")[0].graph
    whole, split = trained(graph, recompute="full"), trained(graph, recompute="full", tp=2, sequence_parallel=True)

    assert saved_bytes(split) == pytest.approx(saved_bytes(whole) / 2, rel=0.05)
    assert only_row(split, "neuronscope.all_gather").shapes == f"fp32[{TOKENS}, 2] → fp32[{TOKENS}, 4]"
    assert split.summary.model_flops == whole.summary.model_flops


@pytest.mark.parametrize(("stages", "batches"), [(1, 3), (4, 1), (4, 2), (4, 9)])
def test_equal_stages_take_one_turn_for_each_batch_and_each_further_stage(stages, batches):
    turns = batches + stages - 1

    assert start_times_ns(one_forward_one_backward([(1, 2, 5)] * stages, batches))[Run(0, UPDATE, 0)] == 3 * turns
    assert max(start_times_ns(forward_only([(7,)] * stages, batches)).values()) == 7 * (turns - 1)


def test_a_stage_holds_a_batch_for_itself_and_each_later_stage():
    tables = trained(pp=4, grad_accum=6)
    peaks = [stage.peak_memory_bytes for stage in tables.stages]

    assert peaks[1] - peaks[2] == 9 * 512 * 256 * 2
    assert (tables.ops["op"] == "neuronscope.send").sum() == 2 * 3
    assert sum(tables.step_parts.values()) == pytest.approx(tables.summary.device_time_s)
    assert tables.step_parts["bubbles"] / tables.summary.device_time_s == pytest.approx(3 / 9, abs=0.1)
    with pytest.raises(InputError, match="4 numbered layers with matmuls, too few for --pp 8"):
        trained(pp=8)


def test_a_long_step_is_condensed_and_loses_neither_busy_time_nor_its_peak():
    short, long = trained(pp=2, grad_accum=8), trained(pp=2, grad_accum=200)
    forward = long.ops.index[long.ops["step_part"] == "forward"]

    def tensor_ns(tables):
        return tables.busy_shares["tensor"] * tables.record.device_ns

    assert len(long.intervals) < len(short.intervals) + 192 * 2 * 2 * 5  # Stages, passes and lanes.
    assert tensor_ns(long) == pytest.approx(25 * tensor_ns(short))
    assert long.lane_busy_ns.loc[forward].equals(25 * short.lane_busy_ns.loc[forward])
    assert set(long.first_runs["runs"]) == {1, 200}
    assert long.peak.size_bytes == short.peak.size_bytes


def test_a_stages_passes_are_its_busy_time_whether_condensed_or_not():
    tables = trained(four_blocks(tokens=8192, width=2048), pp=4, dp=16, nodes=2, zero=1, grad_accum=20)
    passes = tables.pass_spans.assign(length_ns=lambda spans: spans["end_ns"] - spans["start_ns"])
    on_chip = peak_memory(tables.buffers, "sbuf")

    assert len(passes) == 4 * (2 * 20 + 1)
    assert list(passes.groupby("stage")["length_ns"].sum() / 1e9) == pytest.approx(
        [stage.busy_s for stage in tables.stages], rel=0.01
    )
    assert [stage.last_module.split(".")[0] for stage in tables.stages] == ["0", "1", "2", "(loss)"]
    assert on_chip.size_bytes <= tables.record.hardware.sbuf_bytes
    for stage, drawn in step_parts_by_stage(tables, limit=40).items():
        assert len(drawn) <= 10
        assert (drawn["end_ns"] - drawn["start_ns"]).sum() == passes.loc[passes["stage"] == stage, "length_ns"].sum()


def test_aws_metrics_count_the_condensed_batches():
    short, long = (emulated_metrics(trained(tp=2, grad_accum=batches, optimizer="none")) for batches in (4, 40))

    for name in "cc_op_count", "spill_reload_bytes":
        assert long[name] == pytest.approx(10 * short[name], rel=0.02)


def test_only_the_parameters_that_need_gradients_count_as_trained():
    model = nn.Sequential(nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 7))
    record = trained(step_of(model, torch.ones(2, 3)).graph).record

    assert (record.parameters, record.trained_parameters) == (4 * 5 + 6 * 7, 6 * 7)


def test_gradient_buckets_are_exchanged_during_the_last_backward_pass():
    graph = four_blocks(tokens=8192, width=2048)  # Each matrix has 32 MiB, and so fills a bucket.
    hidden, exposed = (trained(graph, dp=32, grad_accum=2, overlap=overlap) for overlap in (True, False))
    exchanges = hidden.intervals[hidden.intervals["lane"] == "link"]

    assert len(exchanges) >= 8
    assert set(exchanges["microbatch"]) == {1}
    assert hidden.step_parts["collective"] < exposed.step_parts["collective"] / 4


def test_clipping_reads_every_gradient_twice_and_writes_it_once():
    tables = trained()
    clipping = tables.ops[tables.ops["op"].isin(("neuronscope.gradient_norm", "neuronscope.clip_gradients"))]

    assert clipping["min_bytes"].sum() == pytest.approx(3 * tables.summary.weight_bytes, rel=1e-3)


@pytest.mark.parametrize("options", [{"zero": 1}, {"sequence_parallel": True}])
def test_an_option_without_effect_says_so(options):
    assert any("has no effect" in note.text for note in trained(**options).record.notes)
