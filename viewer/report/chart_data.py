"""What the report's script draws, as plain data. Figures are computed and worded here, so that all views agree."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.condensed import Listing, listing_of
from neuronscope.profiler.analysis.memory import memory_curve
from neuronscope.profiler.analysis.modules import module_tree
from neuronscope.profiler.analysis.roofline import roofline_points, roofs
from neuronscope.profiler.analysis.tables import ProgramTables, records_of
from neuronscope.profiler.analysis.utilization import utilization
from neuronscope.traces.schema import LANES
from neuronscope.traces.units import format_bandwidth, format_bytes, format_flops, format_number, format_seconds
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import summary as wording

MAX_INTERVALS = 30_000
MAX_MEMORY_POINTS = 2_000
UTILIZATION_PERIODS = 200
_NUMBERS = ("group", "kernel", "stage", "start_ns", "duration_ns", "time_ns", "flops", "hbm_bytes", "intensity")


def _coded(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Repeated layers repeat their text, so each distinct value is stored once."""
    distinct: dict[Any, int] = {}
    codes = [distinct.setdefault(value, len(distinct)) for value in values]
    return {"values": list(distinct), "codes": codes}


def _ops(program: ProgramTables, listing: Listing) -> dict[str, Any]:
    rows = records_of(listing.ops)
    sizes = listing.ops["kernel"].map(program.ops["kernel"].value_counts())
    has_roof = [row["ridge"] is not None for row in rows]
    columns = {
        name: [row[name] for row in rows]
        for name in (*_NUMBERS, "op", "module", "source", "shapes", "dtype", "bound", "cause")
    }
    columns |= {
        "name": [labels.short_op(row["op"]) for row in rows],
        "limiter": [labels.describe_limiter(row["limiter"]) for row in rows],
        "why": [
            wording.explain_bound(row, is_fused=size > 1, is_measured=program.origin == "measured")
            for row, size in zip(rows, sizes, strict=True)
        ],
        "time": [format_seconds(row["time_s"]) for row in rows],
        "flops_text": [format_flops(row["flops"]) for row in rows],
        "hbm_text": [format_bytes(row["hbm_bytes"]) for row in rows],
        "min_text": [format_bytes(row["min_bytes"]) for row in rows],
        "intensity_text": [labels.describe_intensity(row["intensity"], row["ridge"], row["bound"]) for row in rows],
        "ridge_text": [format_number(row["ridge"]) if roof else "-" for row, roof in zip(rows, has_roof, strict=True)],
    }
    return {name: _coded(values) for name, values in columns.items()}


def _roofline(program: ProgramTables, listing: Listing) -> dict[str, Any]:
    points = roofline_points(program)
    points = points.assign(group=points["group"].map(listing.renumbered))
    points = points[listing.groups["ridge"].notna().to_numpy()[points["group"].to_numpy(dtype=int)]]
    bandwidth = program.record.hardware.bandwidth_bytes_per_s
    return {
        "bandwidth": bandwidth,
        "bandwidth_text": format_bandwidth(bandwidth),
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
    intervals = program.intervals.sort_values("start_ns", kind="stable")
    lanes, most = [], MAX_INTERVALS if len(listing.ops) == len(program.ops) else MAX_INTERVALS // 5
    for (stage, lane), own in intervals.groupby(["stage", "lane"]):
        if len(intervals) > most:  # Neighbours merge, keeping their busy time and the longest one's operator.
            own = own.assign(ns=own["end_ns"] - own["start_ns"]).reset_index(drop=True)
            merged = own.groupby(own.index // -(-len(intervals) // most))
            own = own.loc[merged["ns"].idxmax()].assign(start_ns=merged["start_ns"].min().to_numpy())
            own["end_ns"] = own["start_ns"] + merged["ns"].sum().to_numpy()
        prefix = f"Stage {stage} · " if program.record.stages > 1 else ""
        lanes.append(
            {
                "order": [int(stage), LANES.index(lane)],
                "cause": labels.LANE_CAUSES[lane],
                "label": prefix + labels.LANE_NAMES[lane],
                "activity": _coded(own["activity"]),
                "row": listing.rows[own["row"]].tolist(),
                **{name: own[name].tolist() for name in ("start_ns", "end_ns")},
            }
        )
    return sorted(lanes, key=lambda lane: lane["order"])


def _utilization(program: ProgramTables) -> list[dict[str, Any]]:
    shares = utilization(program.intervals, program.record.device_ns, UTILIZATION_PERIODS)
    by_lane = shares.groupby(["lane", "start_ns"])["utilization"].sum() / program.record.stages
    return [
        {
            "lane": lane,
            "label": labels.LANE_NAMES[lane],
            "start_ns": by_lane[lane].index.tolist(),
            "mean": program.busy_shares.get(lane, float(by_lane[lane].mean())),
            "share": by_lane[lane].round(3).tolist(),
        }
        for lane in LANES
        if lane in by_lane
    ]


def _memory(program: ProgramTables, space: str) -> dict[str, Any]:
    curve: pd.DataFrame = memory_curve(program.buffers, space, program.peak.stage)
    curve = curve[curve.index < program.record.device_ns]
    if len(curve) > MAX_MEMORY_POINTS:  # Each stretch is shown by its fullest moment, so that the peak survives.
        stretches = np.arange(len(curve)) * MAX_MEMORY_POINTS // len(curve)
        curve = curve.loc[curve.sum(axis=1).groupby(stretches).idxmax()]
    return {
        "time_ns": curve.index.tolist(),
        "kinds": {kind: curve[kind].tolist() for kind in labels.MEMORY_COLOURS if kind in curve},
    }


def chart_data(program: ProgramTables) -> dict[str, Any]:
    listing = listing_of(program.ops, program.groups)
    groups, numbers = listing.groups, program.ops["group"].map(listing.renumbered)
    is_other = numbers.map(groups.set_index("group")["op"]) != program.ops["op"]
    others = {
        name: program.ops[name].mask(is_other, text)
        for name, text in (("op", "(others)"), ("module", ""), ("folded", ""))
    }
    tree = module_tree(program.ops.assign(group=numbers, **others))
    is_leaf = tree["group"] >= 0
    names = tree["label"].mask(is_leaf, tree["label"].map(labels.short_op))
    return {
        "device_ns": program.record.device_ns,
        "ops": _ops(program, listing),
        "groups": records_of(
            groups[["row", "module", "count", "total_s"]].assign(time=groups["total_s"].map(format_seconds))
        ),
        "tree": records_of(
            tree[["parent", "group", "time_ns", "cause"]].assign(
                label=names + tree["copies"].map(lambda copies: f" × {copies}" if copies > 1 else ""),
                time=(tree["time_ns"] / 1e9).map(format_seconds),
            )
        ),
        "roofline": _roofline(program, listing),
        "lanes": _lanes(program, listing),
        "utilization": _utilization(program),
        "memory": {space: _memory(program, space) for space in ("hbm", "sbuf")},
        "peak_ns": program.peak.time_ns,
        "sbuf_bytes": program.record.hardware.sbuf_bytes,
    }
