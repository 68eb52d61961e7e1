"""What the report's scripts draw, as plain data. Figures reach the scripts already worded, so that all views agree."""

import json
from functools import cache
from typing import Any

import pandas as pd

from neuronscope.profiler.analysis.condensed import (
    OTHERS_ROW,
    Listing,
    listed_groups_by_stage,
    listed_module_tree,
    listed_roofline_points,
    listing_of,
)
from neuronscope.profiler.analysis.debugging import depth_of, sites_by_role
from neuronscope.profiler.analysis.modules import NO_GROUP, bound_or_limiter
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of, values_of
from neuronscope.profiler.analysis.roofline import roofs
from neuronscope.traces.debugging import Debugging
from neuronscope.traces.units import (
    NS_PER_S,
    format_bandwidth,
    format_bytes,
    format_flops,
    format_number,
    format_seconds,
    format_share,
)
from neuronscope.traces.vocabulary import Vocabulary, vocabulary_of
from neuronscope.viewer.report.columns import encode_column
from neuronscope.viewer.report.memory_data import memory_data
from neuronscope.viewer.report.timeline_data import timeline_data
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.debugging import ROLE_NAMES
from neuronscope.viewer.wording.operators import describe_fusion, describe_own_time, detail_rows, explain_bound

_NUMBER_COLUMNS = ("group", "kernel", "stage", "time_ns", "flops", "hbm_bytes", "intensity")
_TEXT_COLUMNS = ("op", "module", "source", "shapes", "dtype", "bound", "step_part")
_WORDED_COLUMNS = (
    "bound_text", "fusion", "arithmetic", "own_time", "share", "name", "limiter", "why", "time", "flops_text",
    "roof_text", "hbm_text", "intensity_text", "ridge_text",
)  # fmt: skip
_PLACE_COLUMNS = ["row", "kernel", "stage", "group", "module", "folded", "source", "start_ns", "start_s"]


def chart_data(program: ProgramTables) -> dict[str, Any]:
    """Return the data of one program's charts and of its table of operators."""
    listing = listing_of(program)
    return {
        "device_ns": program.record.device_ns,
        "stages": program.record.stages,
        "ops": _ops(program, listing),
        "groups": _groups(program, listing.groups),
        "stage_groups": [
            dict(zip(groups.index.tolist(), _groups(program, groups), strict=True))
            for groups in listed_groups_by_stage(program, listing)
        ],
        **_tree(program, listing),
        "roofline": _roofline(program, listing),
        **timeline_data(program, listing),
        **memory_data(program),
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


def _ops(program: ProgramTables, listing: Listing) -> dict[str, Any]:
    ops = listing.ops
    runs = program.first_runs.reindex(ops["kernel"])
    columns = {name: values_of(ops[name]) for name in (*_NUMBER_COLUMNS, *_TEXT_COLUMNS)} | {
        "verdict": bound_or_limiter(ops).tolist(),
        "runs": values_of(runs["runs"]),
        "first_start_ns": values_of(runs["start_ns"]),
        "first_end_ns": values_of(runs["end_ns"]),
    }
    figures = ops.drop(columns=_PLACE_COLUMNS, errors="ignore")
    busy_s = (program.lane_busy_ns / NS_PER_S).iloc[listing.origins]
    names, lanes = list(figures.columns), list(busy_s.columns)

    @cache  # The rows of repeated layers and of loops differ only in their places.
    def texts_of(row: tuple[Any, ...], by_lane_s: tuple[float, ...]) -> dict[str, str | None]:
        return _texts(program, dict(zip(names, row, strict=True)), dict(zip(lanes, by_lane_s, strict=True)))

    rows = zip(*(values_of(figures[name]) for name in names), strict=True)
    texts = list(map(texts_of, rows, map(tuple, busy_s.to_numpy().tolist())))
    columns |= {name: [text[name] for text in texts] for name in _WORDED_COLUMNS}
    return {name: encode_column(values) for name, values in columns.items()}


def _texts(program: ProgramTables, row: dict[str, Any], busy_s: dict[str, float]) -> dict[str, str | None]:
    words = vocabulary_of(program.record)
    return {
        "bound_text": labels.describe_bound(row["bound"], row["limiter"]),
        "fusion": describe_fusion(row),
        "arithmetic": _arithmetic(program, row, busy_s),
        "own_time": describe_own_time(row, words, busy_s),
        "share": _share(program, row["time_s"]),
        "name": labels.short_op(row["op"]),
        "limiter": labels.describe_limiter(row["limiter"], words),
        "why": explain_bound(row, program.record),
        "time": format_seconds(row["time_s"]),
        "flops_text": _bare_flops(row["flops"]),
        "roof_text": _roof_flops(row, words),
        "hbm_text": format_bytes(row["hbm_bytes"]),
        "intensity_text": labels.describe_intensity(row["intensity"], row["ridge"], row["bound"]),
        "ridge_text": labels.describe_ridge(row["ridge"]),
    }


def _bare_flops(flops: int | None) -> str:
    return format_flops(flops).replace("FLOP", "").strip()


def _roof_flops(row: dict[str, Any], words: Vocabulary) -> str:
    """Give the FLOPs that the intensity divides, where they are visibly fewer than the operator's FLOPs."""
    if row["ridge"] is None or _bare_flops(row["roof_flops"]) == _bare_flops(row["flops"]):
        return ""
    return f"{_bare_flops(row['roof_flops'])} on {words.lanes[row['engine']]}"


def _arithmetic(program: ProgramTables, row: dict[str, Any], busy_s: dict[str, float]) -> str:
    """Return a row's named lines for the detail panel. They are JSON text, so that like rows share them."""
    named = {} if row["op"] == OTHERS_ROW else detail_rows(row, program.record, busy_s)
    return json.dumps(list(named.items()), ensure_ascii=False)


def _share(program: ProgramTables, rows_s: float) -> str:
    return format_share(program.share_of_rows(rows_s))


def _groups(program: ProgramTables, groups: pd.DataFrame) -> list[dict[str, Any]]:
    return [
        group | {"time": format_seconds(group["total_s"]), "share": _share(program, group["total_s"])}
        for group in records_of(groups[["row", "module", "count", "total_s"]])
    ]


def _tree(program: ProgramTables, listing: Listing) -> dict[str, Any]:
    tree = listed_module_tree(program, listing)
    is_operator = tree["group"] != NO_GROUP
    names = tree["label"].mask(is_operator, tree["label"].map(labels.short_op))
    counts = tree["copies"].map(lambda copies: f" × {copies}" if copies > 1 else "")
    times_s = tree["time_ns"] / NS_PER_S
    nodes = tree[["parent", "group", "time_ns", "bound"]].assign(
        label=names + counts, time=times_s.map(format_seconds), share=[_share(program, time_s) for time_s in times_s]
    )
    shown = set(tree.loc[tree["time_ns"] > 0, "bound"])
    legend = [{"name": name, "label": label} for name, label in labels.BOUND_NAMES.items() if name in shown]
    return {"tree": records_of(nodes), "tree_legend": legend}


def _roofline(program: ProgramTables, listing: Listing) -> dict[str, Any]:
    points = listed_roofline_points(program, listing)
    bandwidth_bytes_per_s = program.record.hardware.bandwidth_bytes_per_s
    words = vocabulary_of(program.record)
    rest_s = max(program.work_s - points["total_s"].sum(), 0)
    return {
        "rest": f"{format_seconds(rest_s)} of the operators' {format_seconds(program.work_s)} has no place here: "
        "data movement, communication, overhead and what is unknown.",
        "bandwidth": bandwidth_bytes_per_s,
        "bandwidth_text": format_bandwidth(bandwidth_bytes_per_s),
        "points": records_of(points[["group", "intensity", "flops_per_s"]]),
        "roofs": [
            {
                "ridge": roof.ridge,
                "flops_per_s": roof.flops_per_s,
                "label": f"{words.lanes[roof.engine]}, {roof.engine_dtype}: {format_flops(roof.flops_per_s)}/s",
                "ridge_text": format_number(roof.ridge),
            }
            for roof in roofs(program, points).itertuples()
        ],
    }
