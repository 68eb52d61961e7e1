"""Choose a few of a module's shapes to compile, and find what padding the others to them would cost.

Each bucket is a shape that the job ran, so its time was emulated and the cost is not an extrapolation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.units import NS_PER_S

MOST_PADDING = 0.05
"""The recommended buckets are the fewest that add no more than this share to the time of their calls."""
MOST_BUCKETS = 8
"""No more buckets than this are recommended, unless fewer cannot hold every shape."""
_LEAST_SHAPES = 3


class Trial(NamedTuple):
    """The calls of one family of shapes, with each padded to the quickest of some buckets that holds it."""

    buckets: list[ProgramTables]
    """The buckets are in the order of their sizes."""
    padding_s: float
    padding_share: float
    """This is the padding as a share of the time that the calls take unpadded."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Bucketing:
    """The buckets for the programs of one module that differ only in their lengths."""

    module: str
    phase: str
    programs: Sequence[ProgramTables]
    time_s: float
    trials: list[Trial]
    """Each trial has one bucket more than the one before. The last is the recommended one."""

    @property
    def recommended(self) -> Trial:
        return self.trials[-1]

    def lengths_of(self, bucket: ProgramTables) -> dict[str, tuple[int, ...] | int]:
        """Return what tells a bucket from the other shapes: its context in decode, and the inputs that vary.

        An input that only follows an earlier one, as a mask follows the tokens, is left out.
        """
        lengths: dict[str, tuple[int, ...] | int] = {}
        told: set[tuple[int, ...]] = set()
        for name, own in _named_lengths(bucket.record).items():
            axes = zip(*(_named_lengths(program.record)[name] for program in self.programs), strict=True)
            varying = {axis for axis in axes if len(set(axis)) > 1}
            if varying - told:
                lengths[name] = own[0] if name == _CONTEXT else own
                told |= varying
        return lengths


_CONTEXT = "context"


def _named_lengths(record: ProgramRecord) -> dict[str, tuple[int, ...]]:
    assert record.form is not None
    inputs = dict(sorted(record.form.inputs.items(), key=lambda item: "mask" in item[0]))  # Masks come last.
    if record.workload and record.workload.phase == "decode":
        return {_CONTEXT: (record.workload.context or 0,), **inputs}
    return inputs


def lengths_in(record: ProgramRecord) -> tuple[int, ...]:
    """List the length of each axis of a program's inputs."""
    return tuple(length for shape in _named_lengths(record).values() for length in shape)


def family_of(record: ProgramRecord) -> object:
    """Return a key that is equal for programs that differ only in their lengths."""
    if record.form is None or record.workload is None:
        return record.name
    ranks = tuple((name, len(shape)) for name, shape in record.form.inputs.items())
    return record.form.module, record.form.variant, record.workload.phase, ranks


def recommend_buckets(programs: Sequence[ProgramTables]) -> list[Bucketing]:
    """Return the buckets of each family of shapes in which they would save compilations."""
    families: dict[object, list[ProgramTables]] = {}
    for program in programs:
        if program.record.form and program.total_ns:
            families.setdefault(family_of(program.record), []).append(program)
    bucketings = [_bucketing(family) for family in families.values() if len(family) >= _LEAST_SHAPES]
    return [found for found in bucketings if len(found.recommended.buckets) < len(found.programs)]


def _bucketing(family: list[ProgramTables]) -> Bucketing:
    """Start with the shapes that no other holds, and keep adding the bucket that saves the most."""
    family = sorted(family, key=lambda program: lengths_in(program.record))
    holds = _holds(np.array([lengths_in(program.record) for program in family]))
    latencies_ns = np.array([program.record.latency_ns for program in family], dtype=float)
    calls = np.array([program.calls for program in family])
    unpadded_ns = float(calls @ latencies_ns)
    padded_ns = np.where(holds, latencies_ns[:, None], np.inf)

    chosen = list(np.flatnonzero(holds.sum(axis=0) == 1))
    trials = []
    while True:
        quickest_ns = padded_ns[chosen].min(axis=0)
        padding_ns = float(calls @ quickest_ns) - unpadded_ns
        buckets = [family[number] for number in sorted(chosen)]
        trials.append(Trial(buckets, padding_ns / NS_PER_S, padding_ns / unpadded_ns))
        if padding_ns <= MOST_PADDING * unpadded_ns or len(chosen) >= MOST_BUCKETS:
            break
        chosen.append((np.minimum(padded_ns, quickest_ns) @ calls).argmin())

    first = family[0].record
    assert first.form is not None
    assert first.workload is not None
    return Bucketing(
        module=first.form.module,
        phase=first.workload.phase,
        programs=family,
        time_s=unpadded_ns / NS_PER_S,
        trials=trials,
    )


def _holds(lengths: np.ndarray) -> np.ndarray:
    """Return whether each program (a row) can stand in for each program (a column) whose inputs are padded.

    Two programs with equal lengths took different paths through the model, so neither holds the other.
    """
    is_as_long = np.ones((len(lengths), len(lengths)), dtype=bool)
    for axis in lengths.T:
        is_as_long &= axis[:, None] >= axis[None, :]
    return (is_as_long & ~is_as_long.T) | np.eye(len(lengths), dtype=bool)
