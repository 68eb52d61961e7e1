"""Neuron against GPUs, and roofline bounds beside estimates."""

import csv
import json

import pytest
from torch import nn

from helpers import graph_of, meta
from neuronscope.profiler.analysis.diff import Diff
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.running.estimate import estimate
from neuronscope.profiler.sweep.points import Grid, core_kind_of
from neuronscope.profiler.sweep.rows import Sweep, SweepRow, ranked
from neuronscope.runtime.options import parse_options
from neuronscope.traces.settings.options import Options
from neuronscope.viewer.export.sweep import as_csv, as_json
from neuronscope.viewer.report.page import render_diff
from neuronscope.viewer.report.sweep import render_sweep
from neuronscope.viewer.terminal.blocks import make_console
from neuronscope.viewer.terminal.sweep import print_sweep
from neuronscope.viewer.wording import diff as diff_wording
from neuronscope.viewer.wording.sweep import caveats, verdict


def row_of(instance, usd, band=None, latency_s=0.01, **fields):
    options = {"instance": instance, "dp": 1}
    return SweepRow(
        args=f"--instance {instance}",
        fits=True,
        meets_target=latency_s <= 0.03,
        latency_s=latency_s,
        throughput_per_s=1,
        throughput_unit="tokens",
        usd_per_million=usd,
        error_band=band,
        core_kind=core_kind_of(options),
        options=options,
        **fields,
    )


def sweep_of(*rows):
    return Sweep(name="", rows=ranked(rows), max_latency_s=0.03, is_complete=True)


def linear(inputs, outputs, tokens=1):
    layer = nn.Linear(inputs, outputs, bias=False, device="meta").bfloat16()
    return graph_of(layer, meta(tokens, inputs).bfloat16(), shape_only=True)


@pytest.mark.parametrize(
    ("gpu_usd", "gpu_band", "claim", "certainty"),
    [
        # Neuron costs from 0.8 to 1.2. A GPU at 1.55 costs at least 1.24, and one at 1.45 as little as 1.16.
        (1.55, 0.2, "inf2.xlarge is 1.6 times cheaper than g6e.xlarge at this latency", "beyond their error bands"),
        (1.45, 0.2, "inf2.xlarge is 1.4 times cheaper", "overlap too much to tell"),
        (1.01, 0.2, "inf2.xlarge costs about the same as g6e.xlarge", "overlap too much to tell"),
        (0.25, 0.2, "g6e.xlarge is 4.0 times cheaper than inf2.xlarge", "beyond their error bands"),
        (2.1, None, "inf2.xlarge is 2.1 times cheaper", "g6e.xlarge has no error band"),
    ],
)
def test_the_answer_compares_the_best_of_each_kind_that_meets_the_target(gpu_usd, gpu_band, claim, certainty):
    others = row_of("trn1.2xlarge", 1.005, 0.2), row_of("g5.xlarge", 0.1, latency_s=1)
    answer = verdict(sweep_of(row_of("inf2.xlarge", 1, 0.2), row_of("g6e.xlarge", gpu_usd, gpu_band), *others))

    assert answer.startswith(claim)
    assert certainty in answer
    assert ". " not in answer


def test_what_qualifies_a_comparison_is_said():
    neuron, gpu = row_of("inf2.xlarge", 1, 0.2), row_of("g6e.xlarge", 3, 0.2, price_kind="on-demand")
    block = row_of("trn2.3xlarge", 0.5, price_kind="Capacity Block")

    assert "trn2.3xlarge at a Capacity Block price" in verdict(sweep_of(block, neuron, gpu))
    assert "have an error band, inf2.xlarge is 3.0 times" in str(caveats(sweep_of(block, neuron, gpu)))
    assert "No GPU set-up meets the target" in verdict(sweep_of(neuron, row_of("g5.xlarge", 1, latency_s=1)))
    assert verdict(sweep_of(row_of("inf2.xlarge", 0), gpu)).startswith("The cheapest set-up")


def test_a_bound_is_marked_everywhere_and_does_not_win():
    sweep = sweep_of(row_of("h100", 1), row_of("inf2.xlarge", 2, 0.2))
    document = json.loads(as_json(sweep))
    console = make_console()
    with console.capture() as printed:
        print_sweep(console, sweep)

    assert [row["is_roofline_bound"] for row in document["rows"]] == [False, True]
    assert [row["is_roofline_bound"] for row in csv.DictReader(as_csv(sweep).splitlines())] == ["False", "True"]
    assert "is inf2.xlarge" in document["answer"]
    assert "h100 would come first, but it is only a roofline bound" in document["answer"]
    assert sweep.frontier == sweep.rows[:1]
    assert all("Roofline bounds, which" in view for view in (printed.get(), render_sweep(sweep, "")))
    assert "is h100 (roofline bound)" in verdict(sweep_of(row_of("h100", 1)))
    assert "h100" not in verdict(sweep_of(row_of("h100", 3), row_of("inf2.xlarge", 2, 0.2)))


def test_gpus_are_swept_at_degrees_that_hold_the_weights_and_without_lnc():
    grid = Grid({"instance": ["all", "GPU"], "lnc": [1, 2]})
    settings = list(grid.settings({}, linear(2**17, 2**17), Options()))  # The weights take 32 GiB.

    def degrees(instance):
        return [(each["tp"], each["dp"], each.get("lnc")) for each in settings if each["instance"] == instance]

    assert degrees("g5.48xlarge") == [(2, 4, None), (4, 2, None), (8, 1, None)]
    assert degrees("g6e.xlarge") == [(1, 1, None)]
    assert {lnc for _, _, lnc in degrees("trn2.3xlarge")} == {1, 2}
    for group, kind in ("all", "neuron"), ("gpu", "gpu"):
        assert {core_kind_of(each) for each in Grid({"instance": [group]}).settings({}, None, Options())} == {kind}


def test_a_diff_of_two_devices_gives_costs_bands_and_changed_bounds():
    graph = linear(4096, 4096, tokens=256)  # That is 228 FLOP/byte: over the A10G's ridge, and under the others'.
    neuron, gpu, bound = (
        ProgramTables(estimate(graph, parse_options({"instance": name}))[1], 0, 1)
        for name in ("inf2.xlarge", "g5.xlarge", "h100")
    )
    page = render_diff(Diff(neuron, gpu), ("a", "b"))

    assert "g5.xlarge has no error band" in page
    assert "leaves 1 of its 2 cores idle" in page
    assert "1 with another bound" in page
    assert "from 337 to 117 FLOP/byte" in page
    assert "Error band" in page
    assert diff_wording.describe_origins(Diff(neuron, bound)) == "emulated against roofline bound"
    assert "only a roofline bound" in diff_wording.verdict(Diff(neuron, bound))
    assert "DMA" not in diff_wording.verdict(Diff(gpu, bound))


def test_ls_speaks_of_gpus(cli):
    printed = cli("ls", "--instance", "gpu").out

    assert "4 A10G" in printed
    assert "core" not in printed.lower()
    assert "fp8_e4m3" in cli("ls", "--instance", "p5.4xlarge").out
