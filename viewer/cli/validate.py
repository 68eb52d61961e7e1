"""`neuron-profile validate`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.table import Column
from rich.text import Text

from neuronscope.traces.units import format_number
from neuronscope.viewer.cli.messages import working
from neuronscope.viewer.cli.row_arguments import parse_row_arguments, parse_service_arguments
from neuronscope.viewer.terminal.blocks import make_console, make_table, number_column, plain, section

if TYPE_CHECKING:
    from neuronscope.profiler.validation.predict import Prediction

LARGE_ERROR = 0.25


def _as_json(item: "Prediction") -> dict[str, Any]:
    return {
        "family": item.row.family,
        "args": item.row.args,
        "metric": item.row.metric,
        "measured_ms": item.row.measured_ms,
        "predicted_ms": item.predicted_ms,
        "error": item.error,
        "error_band": item.error_band,
        "counters": {
            name: {"measured": measured, "predicted": item.counters[name]}
            for name, measured in item.row.counters.items()
        },
    }


def _shared_flags(arguments: list[list[str]]) -> list[str]:
    """Return the flags, with their values, that every row has. A lone row shares nothing."""
    if len(arguments) < 2:
        return []
    first_flags = arguments[0][1:]  # The model comes before the flags.
    return [flag for flag in first_flags if all(flag in others for others in arguments)]


def _as_table(items: Sequence["Prediction"]) -> list[RenderableType]:
    """Tabulate the rows of one family. Options that every row has are given once, above the table."""
    arguments = [re.split(r"\s+(?=--)", item.row.args) for item in items]
    shared = _shared_flags(arguments)
    table = make_table(
        Column("Set-up", overflow="fold"), *map(number_column, ("Measured ms", "Predicted ms", "Error", "Band"))
    )
    for item, own in zip(items, arguments, strict=True):
        label = plain(" ".join(part for part in own if part not in shared).removeprefix("models/"))
        if item.row.metric != "latency" and not item.row.is_serving:
            label.append(f" ({item.row.metric})", "dim")
        error = Text(f"{item.error:+.1%}", "yellow" if abs(item.error) > LARGE_ERROR else "")
        band = Text("none" if item.error_band is None else f"±{item.error_band:.0%}", "dim")
        table.add_row(label, format_number(item.row.measured_ms), format_number(item.predicted_ms), error, band)
    return [plain(f"All with {' '.join(shared)}", "dim"), table] if shared else [table]


def _print_families(predictions: Sequence["Prediction"], medians: dict[str, float]) -> None:
    console = make_console()
    summary = make_table(Column("Family"), number_column("Rows"), number_column("Median error"))
    for family, error in medians.items():
        own = [item for item in predictions if item.row.family == family]
        console.print(section(plain(family).plain, *_as_table(own)))
        summary.add_row(plain(family), str(len(own)), f"{error:.1%}")
    console.print(section("Emulated against measured", summary))


def validate(
    *,
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[CSV]", help="Your own measurements, with the columns args and measured_ms or tpot_ms."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Compare emulated times with times measured on real hardware."""
    from neuronscope.profiler.validation.measurements import (
        CREDIT,
        FITTED_ROWS,
        GPU_ROWS,
        SERVING_ROWS,
        SINGLE_POINTS,
        TRAINING_ROWS,
        read_measurements,
    )

    paths = [file] if file else [*FITTED_ROWS, GPU_ROWS, TRAINING_ROWS, SERVING_ROWS]
    rows = [row for path in paths for row in read_measurements(path)]
    with working() as progress:
        progress("Loading PyTorch")
        from neuronscope.profiler.validation.predict import median_errors, predict
        from neuronscope.profiler.validation.serving import predict_services

        predictions = predict([row for row in rows if not row.is_serving], parse_row_arguments, progress)
        predictions += predict_services([row for row in rows if row.is_serving], parse_service_arguments, progress)
        predictions.sort(key=lambda item: (paths.index(item.row.file), item.row.line))
        single_points = [] if file else predict(read_measurements(SINGLE_POINTS), parse_row_arguments, progress)
    medians = median_errors(predictions + single_points)
    if as_json:
        document: dict[str, Any] = {"rows": [_as_json(item) for item in predictions], "median_abs_error": medians}
        if not file:
            document["single_points"] = [_as_json(item) for item in single_points]
            document["credit"] = CREDIT
        print(json.dumps(document))
        return
    _print_families(predictions + single_points, medians)
    if not file:
        footer = (
            f"\n{CREDIT} The constants were fitted to most of these rows, so a new model will be further off. "
            "docs/accuracy.md gives their sources, and the error on models left out of the fit."
        )
        make_console().print(Text(footer, "dim"))
