"""Load a MODEL with its options and inputs, as `run`, `compile`, `capture` and `debug` do first."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuronscope.profiler.running.fit import check_fits
from neuronscope.profiler.running.graph_loader import check_suits_stored_program
from neuronscope.profiler.running.huge_batch import check_batch
from neuronscope.profiler.running.lazy_model import LazyModel, Progress
from neuronscope.profiler.running.least_change import Recapture
from neuronscope.profiler.running.weights_or_shapes import load_model
from neuronscope.runtime.frontends.models.reference import StoredProgram
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import check_device, parse_options
from neuronscope.traces.settings.options import Options

if TYPE_CHECKING:
    from neuronscope.runtime.frontends.pytorch.call import Captured


@dataclass(frozen=True, slots=True)
class Job:
    """A captured model, with the options to compile it with."""

    graph: Graph
    options: Options
    with_values: "Captured | None" = None
    """This is None in a shape-only job, which needs no PyTorch."""
    why_shape_only: str | None = None
    recapture: Recapture | None = None

    @property
    def captured(self) -> "Captured":
        from neuronscope.runtime.frontends.pytorch.call import Captured

        return self.with_values or Captured(self.graph, None, [])


def prepare(
    request: Request,
    changes: Mapping[str, Any],
    progress: Progress,
    *,
    must_be_quick: bool = True,
    for_reference: bool = False,
) -> Job:
    """Load and capture the request's MODEL. `changes` holds the compiler's options that the user gave.

    `for_reference` keeps every weight as it was before `--dtype`, and not only those of `--keep`.
    """
    reference = request.reference
    if isinstance(reference, StoredProgram):
        check_suits_stored_program(request)
        return open_program(reference.path, changes, shape_only=bool(request.shape_only))
    options = parse_options(changes)
    check_device(options)
    model = LazyModel(request, progress)
    check_batch(model, request, options)

    def recapture(batch: int, microbatches: int) -> Graph:
        return model.shapes(microbatches, batch)

    loaded = load_model(
        model,
        request,
        progress,
        microbatches=options.microbatches,
        must_be_quick=must_be_quick,
        check=lambda graph: check_fits(graph, options, recapture if model.takes_batch else None),
        unrounded="*" if for_reference else options.keep,
    )
    return Job(
        loaded.graph, options, loaded.with_values, loaded.why_shape_only, recapture if model.takes_batch else None
    )


def open_program(path: Path, changes: Mapping[str, Any], *, shape_only: bool) -> Job:
    """Read a `.nsprog`, and apply `changes` to the options that it was compiled with."""
    from neuronscope.runtime.frontends.stored.program_file import read_program

    captured, stored = read_program(path, shape_only=shape_only)
    reason = "it was compiled without weights" if captured.values is None and not shape_only else None
    return Job(captured.graph, parse_options(changes, stored), None if captured.values is None else captured, reason)
