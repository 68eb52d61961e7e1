"""The JSON document of a run, as `--json` prints it. docs/reference.md defines each key."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import msgspec
import pandas as pd

from neuronscope.profiler.analysis.debugging import modules_to_spare, support_caveat
from neuronscope.profiler.analysis.images import ImageFigures
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.recorded import recorded_section
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.training import training_figures
from neuronscope.traces.debugging import Debugging
from neuronscope.traces.notes import encode_note
from neuronscope.traces.schema import Generation, Hardware, Manifest

JSON_FORMAT = 1


def run_document(
    manifest: Manifest, main: ProgramTables, programs: Sequence[ProgramTables], ops: pd.DataFrame
) -> dict[str, Any]:
    """Build the document. `main` is the program with the most time, and `ops` lists the operators of all programs."""
    record = main.record
    document: dict[str, Any] = {
        "format": JSON_FORMAT,
        "origin": manifest.origin,
        "instance": record.hardware.instance,
        **price_keys(record.hardware),
        "summary": asdict(main.summary),
        "programs": [_program_entry(program) for program in programs],
        "ops": records_of(ops),
        "findings": msgspec.to_builtins(record.findings or ()),
        "meets_target": record.meets_target,
        "memory_by_kind_bytes": None if record.measured else main.peak.bytes_by_kind,
        "busy_shares": main.busy_shares,
        "precision": msgspec.to_builtins(record.precision),
        "error_band_basis": record.error_band_basis,
        "notes": [str(note) for note in record.notes],
    }
    document |= recorded_section(record)
    training = training_figures(main)
    if training:
        document["training"] = asdict(training)
    if manifest.generation:
        document |= _generation_section(manifest.generation, main)
    if manifest.debugging:
        document |= _debugging_section(manifest.debugging, main)
    return document


def price_keys(hardware: Hardware) -> dict[str, Any]:
    """Return the price that a document's costs rest on."""
    return {"usd_per_hour": hardware.usd_per_hour, "price_date": hardware.price_date, "price_kind": hardware.price_kind}


def _program_entry(program: ProgramTables) -> dict[str, Any]:
    return {"name": program.record.name, "calls": program.calls, "summary": asdict(program.summary)}


def _generation_section(generation: Generation, main: ProgramTables) -> dict[str, Any]:
    return {
        **msgspec.to_builtins(generation, enc_hook=encode_note),
        "speed_up": generation.speed_up,
        "notes": [str(note) for note in (*generation.notes, *main.record.notes)],
    }


def image_section(image: ImageFigures, program_notes: list[str]) -> dict[str, Any]:
    """Return the keys that a diffusion pipeline adds to a document, or changes in it."""
    diffusion = image.diffusion
    return {
        "image": {
            "model": diffusion.model,
            "width": diffusion.width,
            "height": diffusion.height,
            "steps": diffusion.steps,
            "batch": diffusion.batch,
            "guidance": diffusion.guidance,
            "latency_s": image.latency_s,
            "error_band": image.error_band,
            "images_per_s": image.images_per_s,
            "usd_per_image": image.usd_per_image,
            "peak_memory_bytes": image.fullest.summary.peak_memory_bytes,
        },
        "meets_target": image.meets_target,
        "notes": [*map(str, image.notes), *program_notes],
    }


def _debugging_section(found: Debugging, main: ProgramTables) -> dict[str, Any]:
    return {
        **msgspec.to_builtins(found, enc_hook=encode_note),
        "passed": found.passed,
        "modules_to_spare": records_of(modules_to_spare(found.drift)),
        "supported_share": main.support.share,
        "supported_operators": main.support.supported,
        "unsupported_operators": records_of(main.support.unsupported),
        "notes": [str(note) for note in (*found.notes, support_caveat(main.record.hardware), *main.record.notes)],
    }
