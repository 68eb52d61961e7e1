"""Fill in the operators of programs that have not been listed yet. A loop may make them faster than they can be."""

from collections.abc import Iterable

from msgspec.structs import replace

from neuronscope.profiler.live.published_program import PublishedProgram
from neuronscope.traces.live.snapshots import NOT_LISTED, OperatorGroup, ProgramState

MOST_DIFFERENCE = 0.25
"""A stand-in's device time is within this share of the program's."""


class StandIns:
    """The listed programs of each model."""

    def __init__(self, entries: Iterable[PublishedProgram]) -> None:
        self._listed: dict[int, list[PublishedProgram]] = {}
        for entry in entries:
            if entry.details:
                self.add(entry)

    def add(self, entry: PublishedProgram) -> None:
        self._listed.setdefault(entry.model_id, []).append(entry)

    def nearest(self, entry: PublishedProgram) -> PublishedProgram | None:
        """Return the listed program of the same model that is nearest in time, if one is near enough."""
        device_s = entry.figures.device_s

        def distance_s(other: PublishedProgram) -> float:
            return abs(other.figures.device_s - device_s)

        found = min(self._listed.get(entry.model_id, ()), key=distance_s, default=None)
        return found if found and distance_s(found) < MOST_DIFFERENCE * device_s else None

    def filled_in(self, entry: PublishedProgram, state: ProgramState) -> ProgramState:
        """Give a state without operators its stand-in's, scaled to its own time, or else one row for all that time."""
        if entry.details:
            return state
        other = self.nearest(entry)
        if other is None or other.details is None:
            whole = OperatorGroup(NOT_LISTED, "", 1, state.device_s, bound=None, intensity=None, ridge=None)
            return replace(state, operators=(whole,))
        scale = state.device_s / other.figures.device_s
        operators = tuple(replace(group, time_s=group.time_s * scale) for group in other.details.operators)
        return replace(state, operators=operators, busy_shares=other.details.busy_shares)
