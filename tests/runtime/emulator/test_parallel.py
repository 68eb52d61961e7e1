"""Pipelines, replicas, links, and the phases of a language model."""

import re
import shlex

import pytest
import torch
from torch import nn

import neuronscope
from helpers import REFERENCE_MODELS, meta, mlp, tables_of
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.traces.errors import InputError
from zoo import write_config


def layers(count=8, width=2048, rows=2048, microbatches=1, **options):
    model = nn.Sequential(
        *(nn.Linear(width, width, bias=False, dtype=torch.bfloat16, device="meta") for _ in range(count))
    )
    graph = capture(model, (meta(rows, width, dtype=torch.bfloat16),), {}, microbatches=microbatches).graph
    return tables_of(graph, **{"instance": "trn1.32xlarge", "microbatches": microbatches} | options)


def test_stages_are_balanced_and_pass_their_results_on():
    whole, staged = layers(), layers(pp=4)
    matmuls = staged.ops[staged.ops["op"] == "aten.linear"]
    sends = staged.ops[staged.ops["op"] == "neuronscope.send"]

    assert list(matmuls["stage"]) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert list(sends["min_bytes"]) == [2048 * 2048 * 2] * 3
    assert staged.peak.bytes_by_kind["weights"] == whole.summary.weight_bytes / 4
    assert staged.summary.device_time_s > whole.summary.device_time_s
    assert staged.record.queued_ns < whole.record.queued_ns / 2


def test_microbatches_fill_the_bubbles():
    one, four = layers(pp=2, rows=2048), layers(pp=2, rows=4 * 2048, microbatches=4)
    slowest_ns = (
        one.ops[one.ops["op"] != "(overhead)"]
        .groupby("stage")
        .apply(lambda ops: (ops["start_ns"] + ops["duration_ns"]).max() - ops["start_ns"].min())
        .max()
    )

    assert four.record.device_ns == one.record.device_ns + 3 * slowest_ns
    assert four.summary.model_flops == 4 * one.summary.model_flops == four.ops["model_flops"].sum()
    assert four.ops["weight_bytes"].sum() == 4 * four.summary.weight_bytes
    assert list(four.ops.query("model_flops > 0")["time_ns"]) == list(4 * one.ops.query("model_flops > 0")["time_ns"])


def test_microbatches_compute_the_whole_batch_and_must_divide_it():
    model, x = mlp(), torch.randn(6, 64)

    torch.testing.assert_close(neuronscope.trace(model, x, pp=2, microbatches=3)(x), model(x))
    with pytest.raises(InputError, match="batch of 6 cannot be divided into 4"):
        neuronscope.trace(model, x, pp=2, microbatches=4)


@pytest.mark.parametrize("model", [nn.LSTM(8, 8), nn.Softmax(0), lambda x: x[:, 0] @ x[:, 0].t()])
def test_microbatches_are_refused_where_they_would_change_the_outputs(model):
    with pytest.raises(InputError, match="mixes values along its inputs' first axis"):
        neuronscope.trace(model, torch.randn(4, 6, 8), microbatches=2)


def test_an_inf1_pipeline_holds_its_weights_on_chip_and_inf2_does_not():
    inf1, inf2 = (layers(rows=1, pp=8, instance=instance) for instance in ("inf1.6xlarge", "inf2.24xlarge"))

    assert inf1.ops["weight_bytes"].sum() == 0
    assert inf2.ops["weight_bytes"].sum() == inf2.summary.weight_bytes


def test_replicas_multiply_throughput_and_divide_cost():
    one, four = (layers(tp=2, pp=2, dp=dp).summary for dp in (1, 4))

    assert four.latency_s == one.latency_s
    assert (four.throughput_per_s, four.usd_per_million) == pytest.approx(
        (4 * one.throughput_per_s, one.usd_per_million / 4)
    )


def test_too_many_cores_names_an_instance_that_has_them():
    with pytest.raises(InputError, match=r"--tp 2 --dp 4 needs 8 cores, and inf2\.xlarge has 2.*inf2\.24xlarge"):
        layers(instance="inf2.xlarge", tp=2, dp=4)


def test_prefill_gives_the_last_logits_and_decode_reads_the_whole_cache(cli, tmp_path):
    folder = write_config(tmp_path / "llama", "llama")  # 2 layers, 2 KV heads of 8, and 100 tokens in FP32.
    prefill = cli("run", folder, "--phase", "prefill", "--seq", 9, "--batch", 3, "--json").json()
    short, long = (
        cli("run", folder, "--phase", "decode", "--context", context, "--json").json()["summary"]
        for context in (64, 1088)
    )

    assert [op["model_flops"] for op in prefill["ops"] if op["module"] == "lm_head"] == [2 * 3 * 32 * 100]
    assert prefill["summary"]["throughput_per_s"] == pytest.approx(3 * 9 / prefill["summary"]["interval_s"])
    assert long["peak_memory_bytes"] - short["peak_memory_bytes"] == pytest.approx(2 * 2 * 2 * 8 * 4 * 1024, rel=0.05)
    assert long["hbm_bytes"] - short["hbm_bytes"] == pytest.approx(2 * 2 * 2 * 8 * 4 * 1024, rel=0.05)
    assert (long["interval_s"], long["throughput_unit"]) == (long["latency_s"], "tokens")


def test_an_encoder_has_no_decode_phase(cli, tmp_path):
    assert (
        "need a causal language model" in cli("run", write_config(tmp_path, "bert"), "--phase", "decode", status=2).err
    )


def test_a_model_that_does_not_fit_names_a_set_up_that_does(cli):
    arguments = "run", REFERENCE_MODELS / "llama-2-13b", "--phase", "decode", "--context", 1024, "--json"

    message = cli(*arguments, status=3).err
    remedy = shlex.split(re.search(r"--instance \S+ --tp \d+", message)[0])

    assert "(weights 24.2 GiB, cache 800 MiB, activations " in message
    assert "has 16.0 GiB" in message
    assert remedy == ["--instance", "inf2.8xlarge", "--tp", "2"]  # The smaller size has too little host memory.
    assert "Warning" not in cli(*arguments, *remedy).err
    assert "exceed the host memory of inf2.xlarge (16.0 GiB)" in cli(*arguments, "--tp", 2).err
