"""What the report's scripts draw, as plain data. Figures reach the scripts already worded, so that all views agree."""

from collections.abc import Iterable
from typing import Any

from neuronscope.profiler.analysis.condensed import Listing, listed_module_tree, listed_roofline_points, listing_of
from neuronscope.profiler.analysis.debugging import depth_of, sites_by_role
from neuronscope.profiler.analysis.modules import NO_GROUP
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.roofline import roofs
from neuronscope.profiler.analysis.timeline import intervals_by_lane, thinned_memory_curve, utilization_by_lane
from neuronscope.traces.debugging import Debugging
from neuronscope.traces.schema import LANES
from neuronscope.traces.units import (
    NS_PER_S,
    format_bandwidth,
    format_bytes,
    format_flops,
    format_number,
    format_seconds,
)
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.debugging import ROLE_NAMES
from neuronscope.viewer.wording.operators import explain_bound

MAX_INTERVALS = 30_000
MAX_INTERVALS_IF_CONDENSED = 6_000
MAX_MEMORY_POINTS = 2_000
UTILIZATION_PERIODS = 200
_NUMBER_COLUMNS = ("group", "kernel", "stage", "start_ns", "duration_ns", "time_ns", "flops", "hbm_bytes", "intensity")
_TEXT_COLUMNS = ("op", "module", "source", "shapes", "dtype", "bound", "cause")


def chart_data(program: ProgramTables) -> dict[str, Any]:
    """Return the data of one program's charts and of its table of operators."""
    listing = listing_of(program)
    return {
        "device_ns": program.record.device_ns,
        "ops": _ops(program, listing),
        "groups": _groups(listing),
        "tree": _tree(program, listing),
        "roofline": _roofline(program, listing),
        "lanes": _lanes(program, listing),
        "utilization": _utilization(program),
        "memory": {space: _memory(program, space) for space in ("hbm", "sbuf")},
        "peak_ns": program.peak.time_ns,
        "sbuf_bytes": program.record.hardware.sbuf_bytes,
    }


def drift_chart_data(found: Debugging) -> dict[str, Any]:
    """Return the data of the chart of error along the model's depth."""
    drift = found.drift
    marks = [{"label": ROLE_NAMES[role], "depth": depth_of(site, drift)} for role, site in sites_by_role(found).items()]
    return {
        "op": [row.op for row in drift],
        "module": [row.module for row in drift],
        "own_error": [row.own_error for row in drift],
        "error": [row.error for row in drift],
        "overflow_share": [row.overflow_share for row in drift],
        "marks": marks,
    }


def _encode_column(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Store each distinct value once, and each cell as its position among them. Repeated layers repeat their text."""
    positions: dict[Any, int] = {}
    codes = [positions.setdefault(value, len(positions)) for value in values]
    return {"values": list(positions), "codes": codes}


def _ops(program: ProgramTables, listing: Listing) -> dict[str, Any]:
    rows = records_of(listing.ops)
    is_measured = program.origin == "measured"
    explanations = [explain_bound(row, is_measured=is_measured) for row in rows]
    columns = {
        "name": [labels.short_op(row["op"]) for row in rows],
        "limiter": [labels.describe_limiter(row["limiter"]) for row in rows],
        "why": explanations,
        "time": [format_seconds(row["time_s"]) for row in rows],
        "flops_text": [format_flops(row["flops"]) for row in rows],
        "hbm_text": [format_bytes(row["hbm_bytes"]) for row in rows],
        "min_text": [format_bytes(row["min_bytes"]) for row in rows],
        "intensity_text": [labels.describe_intensity(row["intensity"], row["ridge"], row["bound"]) for row in rows],
        "ridge_text": [labels.describe_ridge(row["ridge"]) for row in rows],
    }
    copied = {name: [row[name] for row in rows] for name in (*_NUMBER_COLUMNS, *_TEXT_COLUMNS)}
    return {name: _encode_column(values) for name, values in (copied | columns).items()}


def _groups(listing: Listing) -> list[dict[str, Any]]:
    groups = listing.groups[["row", "module", "count", "total_s"]]
    return records_of(groups.assign(time=groups["total_s"].map(format_seconds)))


def _tree(program: ProgramTables, listing: Listing) -> list[dict[str, Any]]:
    tree = listed_module_tree(program, listing)
    is_operator = tree["group"] != NO_GROUP
    names = tree["label"].mask(is_operator, tree["label"].map(labels.short_op))
    counts = tree["copies"].map(lambda copies: f" × {copies}" if copies > 1 else "")
    times = (tree["time_ns"] / NS_PER_S).map(format_seconds)
    return records_of(tree[["parent", "group", "time_ns", "cause"]].assign(label=names + counts, time=times))


def _roofline(program: ProgramTables, listing: Listing) -> dict[str, Any]:
    points = listed_roofline_points(program, listing)
    bandwidth_bytes_per_s = program.record.hardware.bandwidth_bytes_per_s
    return {
        "bandwidth": bandwidth_bytes_per_s,
        "bandwidth_text": format_bandwidth(bandwidth_bytes_per_s),
        "points": records_of(points[["group", "intensity", "flops_per_s"]]),
        "roofs": [
            {
                "ridge": roof.ridge,
                "flops_per_s": roof.flops_per_s,
                "label": f"{labels.LANE_NAMES[roof.engine]}, {roof.engine_dtype}: {format_flops(roof.flops_per_s)}/s",
                "ridge_text": format_number(roof.ridge),
            }
            for roof in roofs(program, points).itertuples()
        ],
    }


def _lanes(program: ProgramTables, listing: Listing) -> list[dict[str, Any]]:
    limit = MAX_INTERVALS if listing.lists_every_operator else MAX_INTERVALS_IF_CONDENSED
    lanes = []
    for stage, lane, intervals in intervals_by_lane(program, limit):
        prefix = f"Stage {stage} · " if program.record.stages > 1 else ""
        lanes.append(
            {
                "order": [stage, LANES.index(lane)],
                "cause": labels.LANE_CAUSES[lane],
                "label": prefix + labels.LANE_NAMES[lane],
                "activity": _encode_column(intervals["activity"]),
                "row": listing.rows[intervals["row"]].tolist(),
                "start_ns": intervals["start_ns"].tolist(),
                "end_ns": intervals["end_ns"].tolist(),
            }
        )
    return lanes


def _utilization(program: ProgramTables) -> list[dict[str, Any]]:
    return [
        {
            "lane": busy.lane,
            "label": labels.LANE_NAMES[busy.lane],
            "start_ns": busy.shares.index.tolist(),
            "mean": busy.mean,
            "share": busy.shares.round(3).tolist(),
        }
        for busy in utilization_by_lane(program, UTILIZATION_PERIODS)
    ]


def _memory(program: ProgramTables, space: str) -> dict[str, Any]:
    curve = thinned_memory_curve(program, space, MAX_MEMORY_POINTS)
    return {
        "time_ns": curve.index.tolist(),
        "kinds": {kind: curve[kind].tolist() for kind in labels.MEMORY_COLOURS if kind in curve},
    }
