"""A script's calls, taken together."""

import json
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from msgspec.structs import replace
from torch import nn

import neuronscope
from helpers import Calls, mlp
from neuronscope.traces.jobs import Loop
from neuronscope.traces.schema import Trace
from neuronscope.traces.store import load_trace, save_trace
from zoo import write_config


@pytest.fixture
def job_of(cli):
    def read(run):
        run.save("job.nstrace")
        return json.loads(cli("view", "job.nstrace", "--output-format", "json").out)["job"]

    return read


def test_the_job_leads_and_the_shapes_of_a_module_share_a_row(cli, job_of):
    large, small = nn.Linear(2048, 2048), mlp()
    with torch.no_grad(), neuronscope.profile(advice=False) as run:
        large(torch.randn(512, 2048))
        for rows in 1, 2, 1:
            small(torch.randn(rows, 64))
    run.export_html("job.html")

    job = job_of(run)
    large_s, one_s, two_s = (program.summary.latency_s for program in run.programs)
    assert job["time_s"] == pytest.approx(large_s + 2 * one_s + two_s)
    starts_s = [0, large_s, large_s + one_s, large_s + one_s + two_s]
    assert [call["start_s"] for call in job["executions"]] == pytest.approx(starts_s)
    modules = [(module["name"], module["calls"], len(module["programs"])) for module in job["modules"]]
    assert modules == [("Linear", 1, 1), ("Sequential", 3, 2)]
    large_bytes, _, two_bytes = (program.summary.peak_memory_bytes for program in run.programs)
    assert job["peak_memory_bytes"] == large_bytes + two_bytes
    assert (job["compilations"], job["ttft_s"], job["loops"]) == (3, None, [])
    for view in cli("view", "job.nstrace", "--output-format", "summary-text").out, Path("job.html").read_text():
        assert view.index("The job takes") < view.index("Fits.")
        assert "needs 3 compilations" in view


def test_the_cost_of_buckets_is_what_the_padded_job_takes(job_of):
    model, lengths = nn.Linear(256, 256), [1, 2, 2, 3, 1000, 1001]

    def job_with(rows):
        with torch.no_grad(), neuronscope.profile(advice=False) as run:
            for count in rows:
                model(torch.randn(count, 256))
        return job_of(run)

    job, padded = job_with(lengths), job_with([3, 3, 3, 3, 1001, 1001])

    (found,) = job["buckets"]
    assert [bucket["lengths"] for bucket in found["buckets"]] == [{"input": [3, 256]}, {"input": [1001, 256]}]
    assert found["padding_s"] == pytest.approx(padded["time_s"] - job["time_s"])
    assert found["fewer"][0]["padding_s"] == pytest.approx(6 * job["executions"][-1]["latency_s"] - job["time_s"])


def test_the_first_token_of_generate_waits_for_the_encoder(job_of):
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    with neuronscope.profile(advice=False) as run:
        model.generate(torch.randint(2, 50, (2, 7)), min_new_tokens=3, max_new_tokens=3)

    job = job_of(run)
    encoder_s, prefill_s, *steps_s = run.executions["latency_s"]
    assert job["ttft_s"] == pytest.approx(encoder_s + prefill_s)
    assert job["tpot_s"] == pytest.approx(sum(steps_s) / 2)
    assert job["loops"][0]["tokens_per_s"] == pytest.approx(2 / job["tpot_s"])
    assert [program.summary.throughput_unit for program in run.programs] == ["samples", "tokens", "tokens", "tokens"]


def test_advice_on_an_encoder_and_its_decoder_is_about_the_steps_and_can_be_followed():
    sizes = {"vocab_size": 30_000, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()

    def run_with(**options):
        with neuronscope.profile(**options) as run:
            model.generate(torch.randint(2, 50, (1, 7)), min_new_tokens=3, max_new_tokens=3)
        return run

    (finding,) = (finding for finding in run_with().findings if finding.change == "--sampling device")

    assert finding.evidence.startswith("In one step")  # Two steps take longer than the prefill.
    assert finding.job.time_s == pytest.approx(run_with(sampling="device", advice=False).executions["latency_s"].sum())


def test_weights_that_modules_share_are_held_once(job_of):
    whole, unrelated = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8)), nn.Linear(64, 32)

    def saved_bytes(part):
        with torch.no_grad(), neuronscope.profile(advice=False) as run:
            part(torch.randn(1, 64))
            whole(torch.randn(1, 64))
        return sum(program.summary.peak_memory_bytes for program in run.programs) - job_of(run)["peak_memory_bytes"]

    assert saved_bytes(whole[0]) == (64 * 32 + 32) * 4
    assert saved_bytes(unrelated) == 0


def test_buckets_name_the_tokens_even_where_their_mask_comes_first(cli):
    class Masked(nn.Embedding):
        def forward(self, attention_mask, input_ids):
            return super().forward(input_ids) * attention_mask[..., None]

    model = Masked(50, 8)
    with torch.no_grad(), neuronscope.profile(advice=False) as run:
        for length in 5, 4, 3:  # Growing by a token would make this a loop that generates.
            model(torch.ones(1, length), torch.ones(1, length, dtype=torch.long))
    run.save("job.nstrace")

    assert "pad input_ids to [1, 5]" in cli("view", "job.nstrace", "--output-format", "summary-text").out


def test_a_loop_written_by_hand_generates_and_other_prompts_do_not(job_of, cli):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    tokens = torch.tensor([[1, 2, 3]])
    with torch.no_grad(), neuronscope.profile(advice=False) as run:
        model(torch.tensor([[7, 8]]))
        for _ in range(3):
            tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)

    (loop,) = job_of(run)["loops"]
    assert (loop["prefill_tokens"], loop["steps"], loop["calls_before_prefill"]) == (3, 2, 0)

    trace = load_trace("job.nstrace")
    save_trace(
        Trace(replace(trace.manifest, loops=(Loop(to_first_token=(1,), later=(4,)),)), trace.tables), "x.nstrace"
    )
    assert "a loop lacks its calls" in cli("view", "x.nstrace", status=2).err


def test_advice_promises_what_the_whole_job_then_takes():
    first, second = nn.Linear(2048, 2048), Calls(lambda _, x: x @ x.mT)

    def run_with(**options):
        with torch.no_grad(), neuronscope.profile(**options) as run:
            first(torch.randn(1, 2048))
            second(torch.randn(8, 64))
        return run

    run = run_with()
    (finding,) = (finding for finding in run.findings if finding.change == "--quantize int8")
    changed_s = run_with(quantize="int8", advice=False).executions["latency_s"].sum()

    assert finding.job.time_s == pytest.approx(changed_s)
    assert finding.gain == pytest.approx(run.executions["latency_s"].sum() / changed_s)


def test_advice_on_speculation_holds_for_the_draft_and_its_target(cli, tmp_path):
    large = write_config(tmp_path / "large", "llama", hidden_size=2048, intermediate_size=4096, num_hidden_layers=1)
    small = write_config(tmp_path / "small", "llama", hidden_size=1024, intermediate_size=4096, num_hidden_layers=1)
    command = "generate", large, "--draft", small, "--acceptance", 0.5, "--seq", 8, "--max-new-tokens", 4, "--json"

    findings = cli(*command).json()["findings"]
    (finding,) = (item for item in findings if item["change"] == "--quantize int8")
    changed = cli(*command, "--quantize", "int8", "--no-advice").json()

    assert len({item["title"] for item in findings}) == len(findings)
    promised = [finding["job"][key] for key in ("time_s", "ttft_s", "tpot_s")]
    assert promised == pytest.approx([changed["job"]["time_s"], changed["ttft_s"], changed["tpot_s"]])


def test_the_larger_of_two_modules_of_a_class_keeps_its_name(job_of):
    draft, target = nn.Linear(8, 4), nn.Linear(8, 4096)
    with torch.no_grad(), neuronscope.profile(advice=False) as run:
        draft(torch.randn(1, 8))
        target(torch.randn(1, 8))

    programs = {module["name"]: module["programs"] for module in job_of(run)["modules"]}
    assert programs == {"Linear": ["Linear #2"], "Linear (36 parameters)": ["Linear"]}


@pytest.mark.parametrize("use", [lambda layer, x: layer.forward(x), lambda layer, x: x @ layer.weight.T + layer.bias])
def test_building_a_model_is_not_part_of_the_job(use):
    x = torch.randn(2, 512)
    with torch.no_grad(), neuronscope.profile(advice=False) as building:
        _, layer = nn.Embedding(1000, 512), nn.Linear(512, 256)
        layer.weight = nn.Parameter(torch.randn(256, 512) / 50)
        use(layer, x)
    with torch.no_grad(), neuronscope.profile(advice=False) as built:
        use(layer, x)

    assert building.summary.latency_s == built.summary.latency_s
    assert building.summary.parameters == built.summary.parameters == 513 * 256


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_first_token_waits_for_every_chunk_of_the_prompt(job_of):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, cache = transformers.GPT2LMHeadModel(config).eval(), None
    with torch.no_grad(), neuronscope.profile(advice=False) as run:
        for width in 32, 32, 1:
            cache = model(torch.randint(50, (1, width)), past_key_values=cache).past_key_values

    first_s, second_s, step_s = run.executions["latency_s"]
    job = job_of(run)
    assert (job["ttft_s"], job["tpot_s"]) == pytest.approx((first_s + second_s, step_s))
    assert {program.summary.throughput_unit for program in run.programs} == {"tokens"}


def test_a_job_that_trains_and_evaluates_is_not_told_to_add_a_phase():
    model = nn.Linear(1024, 1024)
    optimizer = torch.optim.AdamW(model.parameters())
    with neuronscope.profile() as run:
        model(torch.randn(4, 1024)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            model(torch.randn(2, 1024))

    (finding,) = (finding for finding in run.findings if finding.title.startswith("Accumulate gradients"))
    assert (finding.change, finding.caveat) == (None, None)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_pytorchs_warnings_name_the_same_lines_as_without_a_profile(has_gradients):
    def warned_lines(context):
        with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(has_gradients), context:
            warnings.simplefilter("default")
            for _ in range(2):
                torch.tensor(torch.ones(2))  # This warns from C++,
                torch.tensor(torch.ones(2))
                nn.functional.softmax(torch.ones(2, 3))  # this from Python,
                torch.ones(1).std()  # and this from within a kernel.
        return [(item.filename, item.lineno, str(item.message)) for item in caught]

    always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        alone = warned_lines(nullcontext())
        assert [filename for filename, _, _ in alone] == [__file__] * 4
        assert warned_lines(neuronscope.profile(advice=False)) == alone
    finally:
        torch.set_warn_always(always)
