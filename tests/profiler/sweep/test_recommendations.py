"""What a sweep and an error may recommend, and what they must say about it."""

import pytest
from msgspec.structs import replace
from torch import nn

from helpers import graph_of, meta
from neuronscope.profiler.running.fit import estimate_fitting
from neuronscope.profiler.sweep.rows import Sweep, SweepRow, ranked
from neuronscope.runtime.options import check_device, parse_options
from neuronscope.traces.errors import DoesNotFitError, InputError
from neuronscope.viewer.wording import sweep as sweep_wording


def row_of(instance, usd, **fields):
    figures = {"latency_s": usd, "throughput_per_s": 1, "throughput_unit": "tokens", "usd_per_million": usd}
    return SweepRow(args=instance, fits=True, options={"instance": instance}, **figures, **fields)


def sweep_of(*rows):
    return Sweep(name="", rows=ranked(rows), max_latency_s=None, is_complete=True)


def fp32_weights(size_gib):
    columns = 2**16  # A row of FP32 weights is then 2**18 bytes.
    return graph_of(nn.Linear(columns, size_gib * 2**12, bias=False, device="meta"), meta(1, columns), shape_only=True)


def test_an_unsupported_degree_is_listed_apart_and_is_never_the_answer():
    unsupported, supported = row_of("a", 1, is_tp_supported=False), row_of("b", 2, is_tp_supported=True)
    sweep = sweep_of(unsupported, supported)

    assert sweep.rows == [supported, unsupported]
    assert sweep.eligible == sweep.frontier == [supported]
    assert list(sweep_wording.rankings_by_title(sweep).values()) == [[supported], [unsupported]]
    assert sweep_wording.verdict(sweep_of(unsupported)).startswith("No set-up that fits has a --tp")


def test_an_answer_that_mixes_kinds_of_price_says_so():
    block = row_of("a", 1, usd_per_hour=1, price_kind="Capacity Block", price_date="2026-07-22")
    on_demand = row_of("b", 2, usd_per_hour=2, price_kind="on-demand", price_date="2026-07-20")
    mixed = sweep_of(block, on_demand)
    caveats = " ".join(caveat.text for caveat in sweep_wording.caveats(mixed))

    assert sweep_wording.verdict(mixed).endswith("at a Capacity Block price, ranked against on-demand ones.")
    assert "not comparable" in caveats
    assert "The cheapest on demand is b" in caveats
    assert "on-demand rates of 2026-07-20 and Capacity Block rates of 2026-07-22" in sweep_wording.describe_prices(
        mixed
    )
    assert "mixes" in sweep_wording.verdict(sweep_of(replace(block, usd_per_million=3), on_demand))
    assert "Capacity Block" not in sweep_wording.verdict(sweep_of(on_demand))


def test_too_few_cores_does_not_send_an_unsupported_degree_to_a_larger_instance():
    with pytest.raises(InputError, match="supports a --tp of 1, 2, 8, 16, 32"):
        check_device(parse_options({"instance": "trn1.2xlarge", "tp": 4}))


@pytest.mark.parametrize(
    ("size_gib", "options", "message"),
    [
        (40, {}, "--instance trn2.3xlarge --tp 2$"),  # Two logical cores have 24 GiB each.
        (80, {"lnc": 1}, "--instance trn2.3xlarge --tp 8$"),  # Eight physical ones have 12 GiB each.
        (40, {"instance": "g5.xlarge"}, "--instance g6e.xlarge --tp 1$"),  # An L40S has 44.7 GiB.
        (2000, {"instance": "g5.xlarge"}, "fits on no GPU instance"),  # Eight B200s have 1,432 GiB.
        (100, {}, "--instance inf2.24xlarge --tp 8$"),
        (20, {"instance": "trn2.3xlarge", "lnc": 1, "dp": 2}, "12.0 GiB of the 24.0 GiB that the two cores"),
        # Seven replicas of four cores would fit on Trn1, but its runtime lacks that degree.
        (40, {"instance": "trn1.32xlarge", "dp": 7}, "--instance trn2.48xlarge --tp 2$"),
    ],
)
def test_the_smallest_set_up_has_a_supported_degree(size_gib, options, message):
    with pytest.raises(DoesNotFitError, match=message):
        estimate_fitting(fp32_weights(size_gib), parse_options(options))
