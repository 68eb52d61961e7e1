"""The verdict, its bars and the advice agree with one another, in the terminal and in the report."""

import io
import re
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn import functional

from helpers import graph_of, meta
from neuronscope.profiler.advice.subject import Diagnosis
from neuronscope.profiler.advice.trials import _try_diagnosis, with_findings
from neuronscope.profiler.analysis.activities import Activity
from neuronscope.profiler.analysis.comparisons import findings_in_reading_order
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.running.estimate import estimate
from neuronscope.runtime.options import parse_options
from neuronscope.traces.combine import combine
from neuronscope.traces.store import load_trace
from neuronscope.traces.units import format_seconds, format_share
from neuronscope.viewer.report.chart_data import chart_data
from neuronscope.viewer.report.page import render_page
from neuronscope.viewer.terminal.summary import render_summary
from neuronscope.viewer.top.pages import operator_detail
from neuronscope.viewer.top.plots.timeline import draw_timeline
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.breakdowns import breakdowns
from zoo import write_config


def stack(rows, width=4096, layers=8):
    linears = [nn.Linear(width, width, bias=False, dtype=torch.bfloat16, device="meta") for _ in range(layers)]
    return nn.Sequential(*linears, nn.GELU()), meta(rows, width, dtype=torch.bfloat16)


def attention():
    return lambda x: functional.scaled_dot_product_attention(x, x, x), meta(1, 8, 4096, 40, dtype=torch.bfloat16)


CASES = {
    Activity.WEIGHTS: (lambda: stack(1), {}),
    Activity.MATMUL: (lambda: stack(1024, layers=32), {"tp": 2}),
    Activity.ATTENTION: (attention, {}),
    Activity.BUBBLES: (lambda: stack(1), {"instance": "trn1.32xlarge", "pp": 4}),
    Activity.LAUNCH: (lambda: stack(1, width=16), {}),
    Activity.HOST_COPIES: (lambda: (torch.relu, meta(2**24)), {}),
}


@cache
def advised(activity):
    build, options = CASES[activity]
    graph = graph_of(*build(), shape_only=True)
    program, trace = estimate(graph, parse_options(options))
    return Analysis(combine([with_findings(graph, program, trace)], [0]))


def terminal_text(analysis, width=80):
    console = Console(width=width, file=io.StringIO())
    console.print(render_summary(analysis, analysis.main, width, textured=True))
    return " ".join(console.file.getvalue().split())


def report_text(analysis):
    values = {"program": analysis.main, "manifest": analysis.trace.manifest, "unmodelled": []}
    page = render_page("summary.html", **values) + render_page("findings.html", **values)
    return " ".join(re.sub(r"<[^>]*>", " ", page).split())


def analysis_of_run(cli, *arguments):
    cli("run", *arguments, "--shape-only", "--json", "-o", "run.nstrace")
    return Analysis(load_trace("run.nstrace"))


def assert_adds_up(program):
    summary = program.summary
    totals_s = {bar.title: sum(segment.time_s for segment in bar.segments) for bar in breakdowns(program)}
    bound, others = totals_s.pop("Time by bound"), totals_s.values()
    assert [bound, sum(summary.time_by_bound_s.values())] == pytest.approx([summary.device_time_s] * 2)
    for total_s in (*others, sum(program.activities.values()), sum(summary.time_by_cause_s.values())):
        assert total_s == pytest.approx(summary.latency_s)


@pytest.mark.parametrize("largest", CASES)
def test_the_headline_and_the_first_advice_give_the_largest_activity_one_share(largest):
    analysis = advised(largest)
    program = analysis.main
    share = format_share(program.activities[largest] / program.summary.latency_s)

    assert_adds_up(program)
    assert findings_in_reading_order(program)[0].evidence.startswith(f"{share} of the latency")
    for text in terminal_text(analysis), report_text(analysis):
        assert f"Fits. {format_seconds(program.summary.latency_s)} a call; {share} of it is {largest.value}." in text
        for activity in Activity:
            name = activity.value
            mentions = rf"(\S+%) of (?:it is|the latency, or [^,]*, goes to) {name}|{name} (\S+%)"
            shown = {"".join(found) for found in re.findall(mentions, text)}
            assert shown <= {format_share(program.activity_share(activity))}


def test_an_operator_that_is_all_of_an_activity_has_the_headlines_share():
    analysis = advised(Activity.ATTENTION)
    program = analysis.main
    time_s = program.groups.loc[0, "total_s"]
    share = format_share(time_s / program.summary.latency_s)

    assert share != format_share(time_s / program.summary.device_time_s)
    assert f"{share} of it is attention" in terminal_text(analysis)
    assert f"{format_seconds(time_s)} {share} attention" in terminal_text(analysis)
    assert chart_data(program)["groups"][0]["share"] == share


def test_utilization_is_shown_with_the_cores_and_the_rates_that_it_divides_by():
    analysis = advised(Activity.MATMUL)

    for text in terminal_text(analysis, width=120), report_text(analysis):
        # These are 32 × 2 × 1024 × 4096² FLOPs.
        assert "1.10 TFLOP of model arithmetic; 2 cores can reach 91.8 TFLOP/s each" in text
        assert "moved; 2 cores can reach 272 GB/s each" in text


def test_the_explorer_says_why_a_lane_is_busy_for_longer_than_its_operator_takes():
    program = advised(Activity.WEIGHTS).main
    (gelu,) = records_of(program.groups.query("op == 'aten.gelu'"))
    lines = [line.plain for line in operator_detail(program, gelu | {"time_s": 1e-9}).renderables]

    assert any(re.fullmatch(r"Time: .* \(its other work on .*Scalar.* hides behind .*\)", line) for line in lines)


def test_time_on_the_host_is_named_beside_the_bounds_that_it_lacks():
    graph = graph_of(lambda x: torch.relu(torch.from_numpy(torch.relu(x).numpy() + 1)), torch.ones(64))
    analysis = Analysis(combine([estimate(graph, parse_options({}))[1]], [0]))
    waited = format_seconds(analysis.main.activities[Activity.HOST_FALLBACK])
    device = format_seconds(analysis.main.summary.device_time_s)

    assert f"For {waited} of its {device}, the device waits for the host." in terminal_text(analysis)


def test_attention_that_waits_for_the_vector_engine_is_explained_without_an_option():
    first = findings_in_reading_order(advised(Activity.ATTENTION).main)[0]

    assert first.change is None
    assert "keep the Vector engine busy" in first.evidence


def test_the_bound_is_the_rooflines_verdict_and_shares_no_word_or_colour_with_the_hardware():
    analysis = advised(Activity.WEIGHTS)
    ops = analysis.main.ops
    memory_share = ops.loc[ops["bound"] == "memory", "time_s"].sum() / analysis.main.summary.device_time_s
    bound_colours = {labels.BOUND_COLOURS[bound] for bound in ("memory", "compute", "communication")}
    bounds, limiters = ({segment.label for segment in bar.segments} for bar in breakdowns(analysis.main))

    assert f"{format_share(memory_share)} of the device's time is memory-bound" in terminal_text(analysis)
    assert bounds.isdisjoint(limiters)
    assert bound_colours.isdisjoint(labels.LIMITER_COLOURS.values())


def test_an_operator_shows_both_sides_of_its_division_and_whose_kernel_it_is_in():
    text = terminal_text(advised(Activity.WEIGHTS))

    assert "33.6 MFLOP over 32.0 MiB each" in text  # These are 2 × 4096² FLOPs, and 4096² weights of two bytes.
    assert "fused into linear" in text


@pytest.mark.parametrize(("throughput_gain", "is_offered"), [(1.03, False), (1.3, True)])
def test_twice_the_latency_is_not_offered_for_a_sliver_of_throughput(throughput_gain, is_offered):
    def record(latency_ns, throughput_per_s):
        return SimpleNamespace(
            workload=None, latency_ns=latency_ns, throughput_per_s=throughput_per_s, max_latency_s=None
        )

    trials = SimpleNamespace(can_try=lambda _: True, emulate=lambda _: record(2000, throughput_gain))
    finding = _try_diagnosis(Diagnosis("Use a larger batch", "", change={"batch": 2}), record(1000, 1), trials)

    assert (finding is not None) == is_offered


def test_each_stage_of_a_pipeline_is_listed():
    analysis = advised(Activity.BUBBLES)
    program = analysis.main

    # With one microbatch, one of the four stages works at a time.
    assert program.activities[Activity.BUBBLES] == pytest.approx(0.75 * program.summary.device_time_s, rel=0.01)
    for text in terminal_text(analysis), report_text(analysis):
        for stage in program.stages:
            assert f"{stage.stage} {format_seconds(stage.busy_s)} {format_seconds(stage.idle_s)} 64.0 MiB" in text


def test_the_cache_is_not_counted_as_weights(cli, tmp_path):
    sizes = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 16}
    write_config(tmp_path / "llama", "llama", num_hidden_layers=1, max_position_embeddings=4096, **sizes)
    program = analysis_of_run(cli, "llama", "--phase", "decode", "--context", "4096", "--no-advice").main
    times_s, ops = program.activities, program.ops

    assert_adds_up(program)
    # Both stream at the same bandwidth, so their times are in the ratio of their bytes.
    bytes_ratio = ops["cache_bytes"].sum() / ops["weight_bytes"].sum()
    assert times_s[Activity.CACHE] / times_s[Activity.WEIGHTS] == pytest.approx(bytes_ratio, rel=0.1)


def test_a_training_step_shows_its_parts_and_marks_them_on_the_timeline(cli, tmp_path):
    write_config(tmp_path / "bert", "bert")
    analysis = analysis_of_run(cli, "bert", "--phase", "train", "--dp", "2", "--seq", "16", "--no-advice")
    program = analysis.main
    timeline = "\n".join(line.plain for line in draw_timeline(program, 0, program.record.device_ns, 120, 24))

    assert_adds_up(program)
    assert program.activities[Activity.OPTIMIZER] == pytest.approx(program.step_parts["optimizer"])
    for text in terminal_text(analysis), report_text(analysis):
        for part in "forward", "backward", "optimizer", "collective":
            name = part.replace("collective", "exposed communication")
            assert f"{name} {format_share(program.step_parts[part] / program.summary.latency_s)}" in text
    assert re.search(r"Step│ *F[F ]*B[B ]*C[C ]*O", timeline)


def test_with_microbatches_the_timeline_names_only_the_kernels_that_run_at_its_mark(cli, tmp_path):
    write_config(tmp_path / "bert", "bert")
    program = analysis_of_run(cli, "bert", "--pp", "2", "--batch", "4", "--microbatches", "4", "--no-advice").main
    ops, intervals = program.ops, program.intervals
    attention_row = ops.index[ops["op"].str.contains("attention")][0]
    third_run = intervals.query(f"row == {attention_row} and microbatch == 2 and lane == 'tensor'").iloc[0]

    caption = draw_timeline(program, third_run["start_ns"], third_run["end_ns"], 120, 24)[0].plain

    assert caption.endswith(ops.loc[attention_row, "module"])
    (attention_group, *_) = records_of(program.groups[program.groups["op"].str.contains("attention")])
    assert any("cover 4 runs" in line.plain for line in operator_detail(program, attention_group).renderables)
