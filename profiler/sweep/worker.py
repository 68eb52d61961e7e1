"""Compile and emulate one set-up. It runs in another process, or on another machine, and needs no PyTorch."""

import gc
import multiprocessing
import os
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec.structs import replace

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.running.chains import chain_trace, compile_chain, fullest_of
from neuronscope.profiler.running.estimate import compile_program
from neuronscope.profiler.running.fit import check_keep, describe_capacity
from neuronscope.profiler.sweep.rows import SweepRow
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.record import emulate
from neuronscope.runtime.ir.chain import Chain
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import device_for
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.notes import Note, decode_note
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import format_bytes
from neuronscope.traces.vocabulary import vocabulary_of_kind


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


def _with_memory(row: SweepRow, program: Program) -> SweepRow:
    """Fill in a row's memory, and its reason if the program does not fit."""
    needed_bytes = program.peak_memory_bytes
    row = replace(row, peak_memory_bytes=needed_bytes, memory_capacity_bytes=program.memory_capacity_bytes)
    if program.fits:
        return row
    core = vocabulary_of_kind(program.device.core_kind).core
    sizes = f"its fullest {core} needs {format_bytes(needed_bytes)}, and has {describe_capacity(program)}"
    return replace(row, reason=f"It does not fit: {sizes}.")


def _warnings(main: ProgramTables, notes: Sequence[Note], unmodelled_ops: Sequence[str]) -> tuple[str, ...]:
    warnings = [note.text for note in notes if note.is_warning]
    if main.record.hardware.core_kind == "gpu" and main.matmul_dtypes[:1] == ["fp32"]:
        warnings.append("FP32 matmuls leave a GPU's Tensor Cores idle. Compare in 16 bits, with --dtype fp16.")
    if unmodelled_ops:
        warnings.append(f"the time is too low, since {', '.join(unmodelled_ops)} had no cost rule.")
    return tuple(warnings)


def evaluate(graph: bytes, options: Options, row: SweepRow) -> SweepRow:
    """Fill in a row with the figures of an encoded graph under these options, or with the reason it cannot run."""
    try:
        device = device_for(options)
        row = replace(row, is_tp_supported=device.supports_tp(options.ranks))
        check_keep(_decoded(graph), options)
        program = compile_program(_decoded(graph), options)
        row = _with_memory(row, program)
        if not program.fits:
            return row
        tables = ProgramTables(emulate(program), 0, 1)
    except NeuronscopeError as error:
        return replace(row, reason=str(error))
    summary = tables.summary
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
        warnings=_warnings(tables, tables.record.notes, summary.unmodelled_ops),
    )


def evaluate_chain(encoded: bytes, options: Options, row: SweepRow) -> SweepRow:
    """Fill in a row with the figures of a whole image, from an encoded chain, or with the reason it cannot run."""
    chain = msgspec.msgpack.decode(encoded, type=Chain, dec_hook=decode_note)
    try:
        row = replace(row, is_tp_supported=device_for(options).supports_tp(options.ranks))
        programs = compile_chain(chain, options)
        row = _with_memory(row, fullest_of(programs))
        if row.reason:
            return row
        analysis = Analysis(chain_trace(chain, [emulate(program) for program in programs]))
    except NeuronscopeError as error:
        return replace(row, reason=str(error))
    image = analysis.image
    assert image is not None
    hardware = image.main.record.hardware
    return replace(
        row,
        fits=True,
        latency_s=image.latency_s,
        throughput_per_s=image.images_per_s,
        throughput_unit="images",
        usd_per_million=None if image.usd_per_image is None else 1e6 * image.usd_per_image,
        usd_per_hour=hardware.usd_per_hour,
        price_date=hardware.price_date,
        price_kind=hardware.price_kind,
        error_band=image.error_band,
        bound=_bound(image.memory_bound_share),
        memory_bound_share=image.memory_bound_share,
        warnings=_warnings(image.main, [*image.notes, *image.main.record.notes], analysis.unmodelled_ops),
    )
