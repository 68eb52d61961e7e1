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
from neuronscope.viewer.terminal.blocks import make_console, make_table, number_column, plain, section

if TYPE_CHECKING:
    from neuronscope.profiler.validation.predict import Prediction

LARGE_ERROR = 0.25


def _as_json(item: "Prediction") -> dict[str, Any]:
    row = item.row
    measured = {"family": row.family, "args": row.args, "metric": row.metric, "measured_ms": row.measured_ms}
    return measured | {"predicted_ms": item.predicted_ms, "error": item.error}


def _as_table(items: Sequence["Prediction"]) -> list[RenderableType]:
    """Options that every row has are given once, above the table."""
    parts = [re.split(r"\s+(?=--)", item.row.args) for item in items]
    shared = [part for part in parts[0][1:] if len(items) > 1 and all(part in others for others in parts)]
    table = make_table(Column("Set-up", overflow="fold"), *map(number_column, ("Measured ms", "Predicted ms", "Error")))
    for item, own in zip(items, parts, strict=True):
        label = plain(" ".join(part for part in own if part not in shared).removeprefix("models/"))
        error = Text(f"{item.error:+.1%}", "yellow" if abs(item.error) > LARGE_ERROR else "")
        label.append(f" ({item.row.metric})" * (item.row.metric != "latency"), "dim")
        table.add_row(label, format_number(item.row.measured_ms), format_number(item.predicted_ms), error)
    return [plain(f"All with {' '.join(shared)}", "dim"), table] if shared else [table]


def validate(
    *,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[CSV]", help="Your own measurements, with the columns args and measured_ms."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Compare emulated times with times measured on real hardware."""
    from neuronscope.profiler.validation.measurements import (
        CREDIT,
        REFERENCE_ROWS,
        SINGLE_POINTS,
        TRAINING_ROWS,
        read_measurements,
    )

    rows = read_measurements(file) if file else [*read_measurements(REFERENCE_ROWS), *read_measurements(TRAINING_ROWS)]
    with working() as progress:
        progress("Loading PyTorch")
        from neuronscope.profiler.validation.predict import median_errors, predict

        predictions = predict(rows, progress)
        points = [] if file else predict(read_measurements(SINGLE_POINTS), progress)
    medians = median_errors([*predictions, *points])
    if as_json:
        document = {"rows": [*map(_as_json, predictions)], "median_abs_error": medians}
        print(json.dumps(document | ({} if file else {"single_points": [*map(_as_json, points)], "credit": CREDIT})))
        return
    console = make_console()
    summary = make_table(Column("Family"), number_column("Rows"), number_column("Median error"))
    for family, error in medians.items():
        own = [item for item in (*predictions, *points) if item.row.family == family]
        console.print(section(plain(family).plain, *_as_table(own)))
        summary.add_row(plain(family), str(len(own)), f"{error:.1%}")
    console.print(section("Emulated against measured", summary))
    if not file:
        console.print(
            Text(
                f"\n{CREDIT} The constants were fitted to all but training and the single points; docs/accuracy.md "
                f"gives their "
                "sources, and the error on models left out of the fit.",
                "dim",
            )
        )
