"""Compile and emulate one set-up. It runs in another process, or on another machine, and needs no PyTorch."""

import gc
import multiprocessing
import os
import threading
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec.structs import replace

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.running.estimate import compile_program
from neuronscope.profiler.running.fit import check_keep, describe_capacity
from neuronscope.profiler.sweep.rows import SweepRow
from neuronscope.runtime.emulator.record import emulate
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import device_for
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.notes import decode_note
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import format_bytes


def _end_with_parent() -> None:
    """Wait for the parent to end, which a pipe to it tells even if it was killed, and then end this process."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def start_worker(collect_after_objects: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.set_threshold(collect_after_objects)


@lru_cache(maxsize=2)
def _decoded(graph: bytes) -> Graph:
    return msgspec.msgpack.decode(graph, type=Graph, dec_hook=decode_note)


def _bound(memory_bound_share: float | None) -> Literal["memory", "compute"] | None:
    if memory_bound_share is None:
        return None
    return "memory" if memory_bound_share > 0.5 else "compute"


def evaluate(graph: bytes, options: Options, row: SweepRow) -> SweepRow:
    """Fill in a row with the figures of an encoded graph under these options, or with the reason it cannot run."""
    try:
        device = device_for(options)
        row = replace(row, is_tp_supported=device.supports_tp(options.tp))
        check_keep(_decoded(graph), options)
        program = compile_program(_decoded(graph), options)
        needed_bytes = program.peak_memory_bytes
        row = replace(row, peak_memory_bytes=needed_bytes, memory_capacity_bytes=program.memory_capacity_bytes)
        if not program.fits:
            sizes = f"its fullest core needs {format_bytes(needed_bytes)}, and has {describe_capacity(program)}"
            return replace(row, reason=f"It does not fit: {sizes}.")
        tables = ProgramTables(emulate(program), 0, 1)
    except NeuronscopeError as error:
        return replace(row, reason=str(error))
    summary = tables.summary
    warnings = [note.text for note in tables.record.notes if note.is_warning]
    if summary.unmodelled_ops:
        warnings.append(f"the time is too low, since {', '.join(summary.unmodelled_ops)} had no cost rule.")
    return replace(
        row,
        fits=True,
        latency_s=summary.latency_s,
        throughput_per_s=summary.throughput_per_s,
        throughput_unit=summary.throughput_unit,
        usd_per_million=summary.usd_per_million,
        usd_per_hour=device.usd_per_hour,
        price_date=device.price_date,
        price_kind=device.price_kind,
        error_band=summary.error_band,
        bound=_bound(tables.memory_bound_share),
        memory_bound_share=tables.memory_bound_share,
        warnings=tuple(warnings),
    )
