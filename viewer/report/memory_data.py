"""What the report shows of each stage's memory."""

from typing import Any

from neuronscope.profiler.analysis.memory import Peak, group_by_layer, stage_peak
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.timeline import thinned_memory_curve
from neuronscope.traces.units import format_bytes, format_share
from neuronscope.viewer.wording import labels

MAX_POINTS = 2_000
"""The stages share this many points for each of the two spaces."""
MIN_POINTS_IN_A_STAGE = 200
MAX_ALIVE_ROWS = 100
_SPACES = {"hbm": "hbm", "buffer": "sbuf"}
"""The page's source does not name SBUF, which only a NeuronCore has."""


def memory_data(program: ProgramTables) -> dict[str, Any]:
    return {
        "memory": [_stage(program, stage) for stage in range(program.record.stages)],
        "fullest_stage": program.peak.stage,
        "buffer_bytes": program.record.hardware.sbuf_bytes,
    }


def _stage(program: ProgramTables, stage: int) -> dict[str, Any]:
    peaks = {name: stage_peak(program.buffers, space, stage) for name, space in _SPACES.items()}
    where = f", in stage {stage}" if program.record.stages > 1 else ""
    return {
        **{name: _curve(program, _SPACES[name], peak) for name, peak in peaks.items()},
        "title": f"Alive at the peak of {format_bytes(peaks['hbm'].size_bytes)}{where}",
        "alive": _alive_rows(program, peaks["hbm"]),
    }


def _curve(program: ProgramTables, space: str, peak: Peak) -> dict[str, Any]:
    limit = max(MAX_POINTS // program.record.stages, MIN_POINTS_IN_A_STAGE)
    curve = thinned_memory_curve(program, space, peak.stage, limit)
    kinds = [kind for kind in labels.MEMORY_COLOURS if kind in curve]
    sizes = peak.bytes_by_kind
    return {
        "time_ns": curve.index.tolist(),
        "kinds": {kind: curve[kind].tolist() for kind in kinds},
        "peak_ns": peak.time_ns,
        "peak_bytes": peak.size_bytes,
        "peak_text": format_bytes(peak.size_bytes),
        "legend": [{"name": kind, "label": kind, "figure": format_bytes(sizes.get(kind, 0))} for kind in kinds],
    }


def _alive_rows(program: ProgramTables, peak: Peak) -> list[list[str]]:
    """Return the cells of the table of what is alive at a peak: size, share, kind, owner and tensor."""
    if peak.alive.empty:
        return []
    rows = []
    for row in group_by_layer(peak, program.ops).head(MAX_ALIVE_ROWS).itertuples():
        tensors = f"{row.name} and {row.tensors - 1} more" if row.tensors > 1 else row.name
        owner = labels.describe_module(row.owner)
        rows.append([format_bytes(row.size_bytes), format_share(row.share), row.kind, owner, tensors])
    return rows
