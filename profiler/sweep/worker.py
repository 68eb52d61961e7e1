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
from neuronscope.profiler.analysis.training import is_training, tokens_per_s, training_run
from neuronscope.profiler.running.chains import chain_trace, compile_chain, fullest_of
from neuronscope.profiler.running.estimate import compile_program, record_of
from neuronscope.profiler.running.fit import check_keep, describe_capacity
from neuronscope.profiler.sweep.layout_search import Outcome
from neuronscope.profiler.sweep.rows import SweepRow
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.record import emulate
from neuronscope.runtime.ir.chain import Chain
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import device_for
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.notes import Note, decode_note
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S, format_bytes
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
        flags = "--dtype bf16 --master-weights" if is_training(main.record) else "--dtype fp16"
        warnings.append(f"FP32 matmuls leave a GPU's Tensor Cores idle. Compare in 16 bits, with {flags}.")
    if unmodelled_ops:
        warnings.append(f"the time is too low, since {', '.join(unmodelled_ops)} had no cost rule.")
    return tuple(warnings)


def evaluate(graph: bytes, options: Options, row: SweepRow, training_tokens: int | None = None) -> SweepRow:
    """Fill in a row with the figures of an encoded graph under these options, or with the reason it cannot run."""
    return _evaluated(graph, options, row, training_tokens)[0]


def evaluate_layout(
    graph: bytes, options: Options, row: SweepRow, training_tokens: int | None
) -> tuple[SweepRow, Outcome]:
    """Fill in a row, and tell the search how long the step takes even if it does not fit."""
    row, program = _evaluated(graph, options, row, training_tokens)
    if program is None:
        return row, Outcome(None)
    step_s = row.latency_s if row.fits else record_of(program).latency_ns / NS_PER_S
    return row, Outcome(step_s, row.fits, program.peak_memory_bytes)


def _evaluated(
    graph: bytes, options: Options, row: SweepRow, training_tokens: int | None
) -> tuple[SweepRow, Program | None]:
    try:
        device = device_for(options)
        row = replace(row, is_tp_supported=device.supports_tp(options.ranks))
        check_keep(_decoded(graph), options)
        program = compile_program(_decoded(graph), options)
        row = _with_memory(row, program)
        if not program.fits:
            return row, program
        trace = emulate(program, operators_only=True)  # The row has its memory already.
        tables = ProgramTables(trace.with_program(training_tokens=training_tokens), 0, 1)
    except NeuronscopeError as error:
        return replace(row, reason=str(error)), None
    return _with_figures(row, tables), program


def _with_figures(row: SweepRow, tables: ProgramTables) -> SweepRow:
    summary, record = tables.summary, tables.record
    run = training_run(record)
    return replace(
        row,
        fits=True,
        latency_s=summary.latency_s,
        throughput_per_s=summary.throughput_per_s,
        throughput_unit=summary.throughput_unit,
        usd_per_million=summary.usd_per_million,
        usd_per_hour=record.hardware.usd_per_hour,
        price_date=record.hardware.price_date,
        price_kind=record.hardware.price_kind,
        error_band=summary.error_band,
        bound=_bound(tables.memory_bound_share),
        memory_bound_share=tables.memory_bound_share,
        warnings=_warnings(tables, record.notes, summary.unmodelled_ops),
        mfu=summary.mfu,
        tokens_per_s=tokens_per_s(record) if is_training(record) else None,
        run_days=run.days if run else None,
        run_usd=run.usd if run else None,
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
