"""Choose which layouts of a training step to emulate, on the way to the fastest that fits.

Each `--tp` starts at the fewest stages that can hold the state. From there the search moves to neighbours, the fastest
layout first. One that does not fit is timed too: saving memory costs time, so if it is already slower than the best
that fits, its neighbours are left out.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.profiler.running.training_state import TrainingState
from neuronscope.profiler.sweep.layouts import Layout, LayoutSpace
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.settings.options import Options

MAX_LAYOUTS = 80
CONTENDER_MARGIN = 1.2
"""The best layout of a `--tp` is improved further while it is within this factor of the best of all."""
START_TOKENS = 4096
START_SAMPLES = 16
"""A batch starts at about this many tokens or, where a sample has none, this many samples."""


class Outcome(NamedTuple):
    step_s: float | None
    """The time is None for a layout that the compiler refuses."""
    fits: bool = False
    needed_bytes: int = 0


class LayoutSearch:
    """The search on one instance and number of nodes. Call `record` for each of `next_layouts`, until none is left."""

    def __init__(self, space: LayoutSpace, graph: Graph, options: Options, memory_bytes: int) -> None:
        self.space = space
        self._options = options
        self._memory_bytes = memory_bytes
        self._state = TrainingState(graph)
        seq = graph.workload.seq
        self._start_batch = max(START_TOKENS // seq, 1) if seq else START_SAMPLES
        self._outcomes: dict[Layout, Outcome] = {}
        self._expanded: set[Layout] = set()

    def record(self, layout: Layout, outcome: Outcome) -> None:
        self._outcomes[layout] = outcome

    def next_layouts(self) -> list[Layout]:
        if not self._outcomes:
            return self._starts()
        while len(self._outcomes) < MAX_LAYOUTS and (layout := self._most_promising()):
            self._expanded.add(layout)
            neighbours = self._faster(layout) if self._outcomes[layout].fits else self._leaner(layout)
            untried = [each for each in dict.fromkeys(neighbours) if not self._is_settled(each)]
            if untried:
                return untried
        return []

    def _state_bytes(self, layout: Layout) -> float:
        setting = self.space.setting(layout)
        del setting["batch"]
        return self._state.least_bytes(replace(self._options, **setting))

    def _starts(self) -> list[Layout]:
        """Start each `--tp` with few stages, and where `--zero 3` allows fewer still, with those too."""
        space = self.space
        starts = []
        for tp in space.tp_degrees:
            usual = [space.start(tp, pp, self._start_batch) for pp in space.stage_counts(tp)]
            sharded = [each for layout in usual for each in (layout, *space.along(layout, "zero", upwards=True))]
            for layouts in usual, sharded:
                starts += [each for each in layouts if self._state_bytes(each) < self._memory_bytes][:1]
        return list(dict.fromkeys(starts)) or sharded[-1:]  # The leanest then shows how much memory is lacking.

    def _most_promising(self) -> Layout | None:
        times_s = {layout: each.step_s for layout, each in self._outcomes.items() if each.step_s is not None}
        best_by_tp_s: dict[int, float] = {}
        for layout, time_s in times_s.items():
            if self._outcomes[layout].fits:
                best_by_tp_s[layout.tp] = min(time_s, best_by_tp_s.get(layout.tp, inf))
        best_s = min(best_by_tp_s.values(), default=inf)

        def is_promising(layout: Layout) -> bool:
            if self._outcomes[layout].fits:
                return times_s[layout] == best_by_tp_s[layout.tp] <= CONTENDER_MARGIN * best_s
            return times_s[layout] < best_s

        open_layouts = [layout for layout in times_s if layout not in self._expanded and is_promising(layout)]
        return min(open_layouts, key=times_s.__getitem__, default=None)

    def _faster(self, layout: Layout) -> Iterator[Layout]:
        """Yield the neighbours of a layout that fits. More recomputation, or `--zero 3`, is never faster."""
        moves = [("batch", True), ("batch", False), ("pp", True), ("pp", False), ("recompute", False)]
        moves += [("zero", layout.zero == 0), ("sequence_parallel", not layout.sequence_parallel)]
        for name, upwards in moves:
            neighbour = next(self.space.along(layout, name, upwards=upwards), None)
            if neighbour and self._state_bytes(neighbour) < self._memory_bytes:
                yield neighbour

    def _leaner(self, layout: Layout) -> Iterator[Layout]:
        """Yield the neighbours that need less memory."""
        for name, upwards in ("batch", False), ("recompute", True), ("sequence_parallel", True):
            yield from list(self.space.along(layout, name, upwards=upwards))[:1]
        for name in "zero", "pp":
            further = self.space.along(layout, name, upwards=True)
            yield from [each for each in further if self._predicted_bytes(each, layout) < self._memory_bytes][:1]

    def _predicted_bytes(self, layout: Layout, known: Layout) -> float:
        """Scale the memory of a layout that differs only in its stages or sharding. It errs on the low side."""

        def held_share(each: Layout) -> float:
            """The first stage holds its layers' activations for one batch for each stage."""
            return each.batch * min(each.pp, int(self.space.setting(each)["grad_accum"])) / each.pp

        rest_bytes = self._outcomes[known].needed_bytes - self._state_bytes(known)
        return self._state_bytes(layout) + 0.8 * rest_bytes * held_share(layout) / held_share(known)

    def _is_settled(self, layout: Layout) -> bool:
        """Tell whether a layout was tried, or saves less than one with the same degrees that did not fit."""
        if layout in self._outcomes:
            return True
        return any(
            outcome.step_s is not None and not outcome.fits and self._saves_at_least(other, layout)
            for other, outcome in self._outcomes.items()
        )

    def _saves_at_least(self, lean: Layout, other: Layout) -> bool:
        recomputes_as_much = lean.recompute in (other.recompute, "full") or other.recompute == "none"
        return (
            (lean.tp, lean.pp) == (other.tp, other.pp)
            and lean.batch <= other.batch
            and lean.zero >= other.zero
            and lean.sequence_parallel >= other.sequence_parallel
            and recomputes_as_much
        )
