"""The conclusions that the views put in words."""

import torch
from torch import nn

from helpers import meta, profiled
from neuronscope.profiler.analysis.comparisons import Comparison, compare, finding_outcome
from neuronscope.profiler.analysis.diff import Diff
from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.traces.schema import Finding
from neuronscope.viewer.wording.sweep import caveats


def linear_stack(rows, **options):
    """Profile enough layers that they outweigh the host's copies of the input and the output."""
    layers = [nn.Linear(8192, 8192, bias=False, dtype=torch.bfloat16, device="meta") for _ in range(16)]
    return profiled(nn.Sequential(*layers), meta(rows, 8192, dtype=torch.bfloat16), **options)


def test_a_finding_without_a_change_has_an_unknown_outcome():
    tables = linear_stack(1)

    outcome = finding_outcome(Finding(title="Do less", evidence=""), tables)

    assert outcome.latency_s == Comparison(tables.summary.latency_s, None)
    assert outcome.throughput_per_s == Comparison(tables.summary.throughput_per_s, None)


def test_smaller_weights_save_memory_time_whichever_side_they_are_on():
    whole, quantized = linear_stack(1), linear_stack(1, quantize="int8")

    assert Diff(whole, quantized).main_cause == Diff(quantized, whole).main_cause == "memory"


def test_a_comparison_knows_which_way_is_better():
    assert compare(4, 3, prefer="lower") == Comparison(4, 3, 0.75, "better")
    assert compare(4, 3, prefer="higher") == Comparison(4, 3, 0.75, "worse")
    assert compare(4, 3, prefer=None) == Comparison(4, 3, 0.75, "neither")
    assert compare(0, 3, prefer="lower") == Comparison(0, 3, None, "neither")


def test_an_interruption_and_a_rows_warning_are_the_only_severe_caveats_of_a_sweep():
    row = SweepRow(args="", fits=True, warnings=("it spills.",), options={"instance": "inf2.xlarge"})

    found = caveats(Sweep(name="model", rows=[row], max_latency_s=None, is_complete=False))

    assert [caveat.severity for caveat in found] == ["warning", "info", "warning", "info"]
    assert found[2].text == "Warning: it spills."
