"""`plan`, from the emulated steps of a tiny model to the answer."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neuronscope.profiler.planning import search
from neuronscope.profiler.planning.deployment import Deployment
from neuronscope.profiler.planning.load import Lengths, Load
from neuronscope.profiler.planning.search import evaluate
from neuronscope.profiler.planning.served_model import load_served_model
from neuronscope.profiler.planning.sizing import Sizing
from neuronscope.profiler.planning.traffic import Traffic
from neuronscope.profiler.running.step_shapes import StepShape
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.hardware.catalog import INSTANCE_GROUPS
from neuronscope.traces.settings.options import Options
from neuronscope.viewer.api.service_flags import ServiceFlags, grid_of, service_of
from zoo import write_config

ONE_CORE = {"instance": "inf2.xlarge", "dp": 1}
LENGTHS = {"prompt_tokens": "100", "output_tokens": "11", "max_len": "128"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_config(
        tmp_path_factory.mktemp("plan") / "llama", "llama", num_hidden_layers=1, max_position_embeddings=512
    )


@pytest.fixture(scope="module")
def served(folder):
    """Return a function that puts the model under a service. All the services share their emulated steps."""
    model = load_served_model(Request(model=str(folder)), service_of(ServiceFlags(rate="1", **LENGTHS)))

    def under(**flags):
        service = service_of(ServiceFlags(**LENGTHS | flags))
        return replace(model, service=replace(service, traffic=replace(service.traffic, max_len=service.max_len)))

    return under


def step_times_s(model, batch):
    deployment = Deployment(model, Options(), batch)
    return deployment.step_s(StepShape("prefill", 1, 128, 128)), deployment.step_s(StepShape("decode", batch, 1, 128))


def test_one_user_waits_for_one_prefill_and_ten_decode_steps_of_the_whole_batch(served):
    model = served(concurrency="1")
    prefill_s, decode_s = step_times_s(model, 4)
    row = evaluate(model, ONE_CORE | {"price": "3.6"}, 4)

    assert (row.ttft_s.p99, row.tpot_s.mean) == pytest.approx((prefill_s, decode_s))
    assert row.requests_per_s == pytest.approx(1 / (prefill_s + 10 * decode_s))
    assert row.usd_per_million == pytest.approx(0.001 / (11 * row.requests_per_s) * 1e6)  # A tenth of a cent a second.


def test_busy_users_are_stalled_by_each_others_prefills(served):
    model = served(concurrency="4")
    prefill_s, decode_s = step_times_s(model, 4)
    row = evaluate(model, ONE_CORE, 4)

    # In the time of one request, its ten steps pass, and each of the four users has a prefill.
    assert row.requests_per_s == pytest.approx(4 / (4 * prefill_s + 10 * decode_s))
    assert row.tpot_s.mean == pytest.approx(decode_s + 3 * prefill_s / 10)


def test_a_load_at_the_saturated_rate_is_overloaded_and_has_no_latency(served):
    prefill_s, decode_s = step_times_s(served(rate="1"), 1)
    rate_per_s = 1 / (prefill_s + 10 * decode_s)
    row = evaluate(served(rate=str(rate_per_s)), ONE_CORE, 1)

    assert row.is_overloaded
    assert (row.latency_s.p99, row.ttft_s.mean) == (None, None)
    assert row.requests_per_s == pytest.approx(rate_per_s)


def test_even_arrivals_need_as_many_instances_as_requests_overlap(served):
    prefill_s, decode_s = step_times_s(served(rate="1"), 1)
    request_s = prefill_s + 10 * decode_s
    row = evaluate(served(rate=str(2.7 / request_s), arrivals="even", max_latency="1s"), ONE_CORE, 1)

    assert (row.instances, row.meets_target) == (3, True)
    assert row.latency_s.p99 == pytest.approx(request_s)
    assert row.headroom == pytest.approx(3 / 2.7 - 1, abs=0.025)
    assert row.holds_at_slow_end is (None if row.error_band is None else 2.7 * (1 + row.error_band) < 3)


def test_neuron_needs_a_whole_slot_for_each_of_the_batch_and_a_gpu_takes_what_is_left(served):
    model = served(rate="1")
    config = model.costs.graphs.capturer.source.text_config
    slot_bytes = 2 * 128 * config.num_key_value_heads * config.head_dim * 4 + 8  # FP32 keys and values, and a position.
    one, many = (Deployment(model, Options(), batch) for batch in (1, 9))
    gpu = Deployment(model, Options(instance="g5.xlarge"), 9)

    assert many.needed_bytes - one.needed_bytes == 8 * slot_bytes
    assert gpu.server.cache_tokens == (gpu.memory.capacity_bytes - gpu.memory.fixed_bytes) * 128 // slot_bytes


def test_a_prefill_after_cached_tokens_attends_to_them(served):
    graph = served(rate="1").costs.graphs.graph(StepShape("prefill", 1, 128, 384))
    (attention,) = (node for node in graph.nodes if "attention" in node.op)

    assert (attention["query"].shape[-2], attention["key"].shape[-2]) == (128, 384)


def test_sizes_of_one_family_share_their_costs(served):
    costs, shape = served(rate="1").costs, StepShape("prefill", 1, 128, 128)
    small, large, other = (
        costs.cost(Options(instance=name), shape) for name in ("inf2.xlarge", "inf2.8xlarge", "trn2.3xlarge")
    )

    assert small is large
    assert other.time_s != small.time_s


def test_a_draft_runs_for_each_guess_and_the_target_checks_them_all(served):
    model = served(rate="1", draft="small", acceptance="0.5", speculation_length="2")
    deployment = Deployment(replace(model, draft_costs=model.costs), Options(), 1)
    passes = deployment.passes(StepShape("decode", 1, 1, 128))

    assert [(one.shape.width, one.calls) for one in passes] == [(3, 1), (1, 2)]
    assert deployment.server.tokens_per_step == 1 + 0.5 + 0.25


def test_requests_past_the_limit_are_refused_and_the_rest_served(folder):
    service = service_of(ServiceFlags(rate="1", prompt_tokens="100-119", output_tokens="19", max_len="128"))
    model = load_served_model(Request(model=str(folder)), service)

    assert model.service.traffic.prompt == Lengths(100, 119)
    assert model.service.traffic.accepted_rate_per_s == pytest.approx(0.5, abs=0.02)
    assert "requests are refused" in model.notes[-1].text


def test_the_answer_tells_of_refused_requests_and_of_a_wait_that_no_target_limits(cli, folder):
    flags = "--instance inf2.xlarge --tp 2 --max-batch 1 --max-len 128 --max-tpot 1s --requests load.csv --no-advice"
    Path("load.csv").write_text("time,prompt_tokens,output_tokens\n" + "0,9,2\n" * 3 + "0,200,2\n")
    shown = " ".join(cli("plan", folder, *flags.split()).out.split())

    assert "It refuses 25% of the requests" in shown
    assert "They have 88% of the prompts' tokens" in shown  # 200 of 227.
    assert "No target limits the time to first token" in shown


@pytest.mark.parametrize("instance", ["inf2.xlarge", "g5.xlarge"])
def test_an_embedder_runs_single_requests_where_a_batch_is_mostly_padding(tmp_path, monkeypatch, instance):
    """A token takes 10 µs. Alone, the mean request takes at most 3.2 ms, and in a full batch about 5 ms."""
    monkeypatch.setattr(Deployment, "step_s", lambda _, shape: 1e-5 * shape.batch * shape.width + 1e-4)
    flags = ServiceFlags(rate="250", prompt_tokens="1-512", buckets="128,256,384,512", max_latency="1s")
    folder = write_config(tmp_path / "bert", "bert", num_hidden_layers=1, max_position_embeddings=512)
    row = evaluate(
        load_served_model(Request(model=str(folder)), service_of(flags)), {"instance": instance, "dp": 1}, None
    )

    assert (row.instances, row.options["max_batch"]) == (1, 1)


def test_a_target_that_nothing_meets_exits_with_1_and_names_the_nearest(cli, folder):
    flags = "--instance inf2.xlarge --rate 1 --prompt-tokens 9 --output-tokens 1 --max-batch 1 --max-ttft 1us"
    shown = cli("plan", folder, *flags.split(), status=1).out

    assert "The nearest is 1 × inf2.xlarge" in shown
    assert "even with a replica for each request" in " ".join(shown.split())


def test_an_embedder_is_planned_and_its_arguments_reproduce_the_row(cli, tmp_path):
    model = write_config(tmp_path / "bert", "bert", num_hidden_layers=1)
    (tmp_path / "load.csv").write_text("time,prompt_tokens,output_tokens\n0,9,0\n1,20,0\n2,30,0\n")
    flags = "--instance trn1.2xlarge,inf2.xlarge --requests load.csv --max-batch 1 --max-latency 1s --json"
    best, dearer = cli("plan", model, *flags.split(), "-o", "rows.csv").json()["rows"]
    table = pd.read_csv("rows.csv")

    assert best["usd_per_hour"] < dearer["usd_per_hour"]
    assert table["instance"].tolist() == ["inf2.xlarge", "trn1.2xlarge"]
    assert table["latency_p99_s"][0] == pytest.approx(best["latency_s"]["p99"])
    assert (best["requests"], best["instances"], best["tpot_s"]["p99"]) == (3, 1, None)
    assert cli("plan", model, *shlex.split(best["args"]), "--json").json()["rows"] == [best]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "exactly one of --rate"),
        ("--rate nan", "--rate takes requests a second"),
        ("--rate 1 --prompt-tokens 9-3", "as in 3-9"),
        ("--rate 1 --batch 4", "--max-batch"),
        ("--rate 1 --draft small", "needs --acceptance"),
        ("--rate 1 --phase forward --output-tokens 5", "Leave out one of them"),
    ],
)
def test_bad_input_is_named(cli, flags, message):
    assert message in cli("plan", *flags.split(), status=2).err


def test_a_search_leaves_out_only_the_unnamed_instances_that_cannot_be_cheapest(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(INSTANCE_GROUPS, "all", lambda: ["inf2.xlarge", "inf2.8xlarge", "trn1.2xlarge"])
    monkeypatch.setattr(search, "TOGETHER", 1)
    monkeypatch.setattr(search, "workers", lambda _: ThreadPoolExecutor(1))
    (tmp_path / "load.csv").write_text("time,prompt_tokens,output_tokens\n0,9,0\n1,20,0\n")
    model = write_config(tmp_path / "bert", "bert", num_hidden_layers=1)
    flags = "--instance all,inf2.8xlarge --requests load.csv --max-batch 1 --max-latency 1s --json"
    document = cli("plan", model, *flags.split()).json()

    assert [row["options"]["instance"] for row in document["rows"]] == ["inf2.xlarge", "inf2.8xlarge"]
    assert any("Not tried" in note and "trn1.2xlarge" in note for note in document["notes"])


def test_a_dask_cluster_gives_the_same_plan(cli, folder):
    distributed = pytest.importorskip("distributed")
    flags = "--concurrency 1 --prompt-tokens 9 --output-tokens 3 --no-advice --json"
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        remote = cli("plan", folder, *flags.split(), "--scheduler", cluster.scheduler_address).json()
        assert cluster.scheduler.n_tasks == 2  # A prefill and a decode step.

    assert remote == cli("plan", folder, *flags.split()).json()


def test_a_gpu_keeps_its_batch_limit_and_shows_steps_of_the_typical_size(folder, tmp_path):
    (tmp_path / "load.csv").write_text("time,prompt_tokens,output_tokens\n0,16,8\n9,16,8\n")
    service = service_of(ServiceFlags(requests=str(tmp_path / "load.csv"), max_len="512", max_ttft="1s"))
    grid = grid_of({"instance": ["g5.xlarge"]}, service)
    plan = search.plan(str(folder), grid, service, lambda *_: None, wants_detail=True)

    assert plan.best.options["max_batch"] == 256
    # Halfway through its output, a request has 16 + 8 / 2 tokens.
    assert [step.name for step in plan.detail.programs] == ["prefill of 16, batch 1", "decode, cache of 20, batch 1"]
    assert any("slowest 1 of 2 requests" in note.text for note in plan.notes)


def test_a_whole_simulation_may_need_fewer_instances_than_a_short_one(served, monkeypatch):
    monkeypatch.setattr(Sizing, "likely_instances", 2)

    assert evaluate(served(concurrency="1", max_latency="1s"), ONE_CORE, 1).instances == 1


@pytest.mark.parametrize(("span_in_requests", "is_overloaded"), [(2, False), (20, True)])
def test_a_recording_that_fits_the_slots_overloads_a_server_only_if_it_lasts(served, span_in_requests, is_overloaded):
    model = served(rate="1")
    prefill_s, _ = step_times_s(model, 64)
    # A request for one token is one prefill, so 60 of them in either span are more than the server can answer.
    arrival_s = np.linspace(0, span_in_requests * prefill_s, 60)
    load = Load(prompt_tokens=np.full(60, 100), output_tokens=np.full(60, 1), arrival_s=arrival_s)

    assert evaluate(replaying(model, load), ONE_CORE, 64).is_overloaded is is_overloaded


def replaying(model, load):
    return replace(model, service=replace(model.service, traffic=Traffic(recording=load, max_len=128)))


def test_a_prefix_cache_that_finds_nothing_leaves_the_saturated_rate_alone(served):
    """Of two replicas, the first gets all the short answers."""
    load = Load(
        prompt_tokens=np.full(100, 100),
        output_tokens=np.tile([1, 21], 50),
        arrival_s=np.arange(100.0),
        prefix_blocks=[(number,) for number in range(100)],
    )
    model = replaying(served(rate="1", prefix_cache=True), load)
    prefill_s, decode_s = step_times_s(model, 1)

    saturated = Deployment(model, Options(), 1).saturated(replicas=2)
    assert saturated.requests_per_s == pytest.approx(1 / (prefill_s + 10 * decode_s), rel=0.01)


def test_a_sample_of_a_recording_does_not_rule_out_a_target_that_the_whole_meets(served):
    """The sample is every second request. The 15 long answers are 1.5% of that, and 0.75% of the whole."""
    prefill_s, decode_s = step_times_s(served(rate="1"), 1)
    output_tokens = np.full(2000, 1)
    output_tokens[100:130:2] = 21
    load = Load(prompt_tokens=np.full(2000, 100), output_tokens=output_tokens, arrival_s=np.arange(2000.0))
    model = replaying(served(rate="1", max_latency=f"{prefill_s + decode_s}s"), load)

    assert Sizing(Deployment(model, Options(), 1)).miss_when_alone is None


def test_the_notes_set_the_prefixes_that_replicas_find_against_those_that_repeat(cli, tmp_path):
    """Four prompts share their first half. One cache would miss it once, and two replicas miss it once each."""
    model = write_config(tmp_path / "llama", "llama", num_hidden_layers=1, max_position_embeddings=2048)
    lines = (f'{{"timestamp":{n}000,"input_length":1024,"output_length":1,"hash_ids":[0,{n}]}}' for n in range(1, 5))
    Path("load.jsonl").write_text("\n".join(lines))
    flags = "--instance inf2.xlarge --max-batch 2 --requests load.jsonl --prefix-cache --no-advice --buckets none"
    shown = " ".join(cli("plan", model, *flags.split()).out.split())

    assert "38% of the prompts' tokens repeat" in shown
    assert "25% of the prompts' tokens are found" in shown


def test_an_embedders_typical_step_is_as_long_as_the_longest_of_its_batch(tmp_path):
    """Each batch has three short requests and a long one."""
    (tmp_path / "load.csv").write_text("time,prompt_tokens,output_tokens\n" + ("0,8,0\n" * 3 + "0,16,0\n") * 4)
    model = write_config(tmp_path / "bert", "bert", num_hidden_layers=1)
    service = service_of(ServiceFlags(requests=str(tmp_path / "load.csv"), max_batch="4", max_len="16"))
    grid = grid_of({"instance": ["g5.xlarge"]}, service)
    plan = search.plan(str(model), grid, service, lambda *_: None, wants_detail=True)

    assert [step.name for step in plan.detail.programs] == ["forward of 16, batch 4"]
