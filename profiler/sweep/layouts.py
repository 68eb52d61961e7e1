"""The ways to lay one global batch of a training step out on some nodes, and which of them are neighbours."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from neuronscope.profiler.sweep.points import Setting
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM

SEARCHED_OPTIONS = ("tp", "pp", "dp", "batch", "grad_accum", "zero", "sequence_parallel", "recompute")
_RECOMPUTE = ("none", "selective", "full")


class Layout(NamedTuple):
    """The replicas and the accumulated batches follow from these, the cores and the global batch."""

    tp: int
    pp: int
    batch: int
    zero: int
    sequence_parallel: bool
    recompute: str


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, int(number**0.5) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


class LayoutSpace:
    """The layouts that use every core and give exactly the global batch. `given` limits options to a user's lists."""

    def __init__(self, device: Device, ep: int, global_batch: int, given: Mapping[str, Sequence[Any]]) -> None:
        self._cores = device.cores
        self._ep = ep
        self._global_batch = global_batch
        self._given = given
        supported = [ranks // ep for ranks in device.recommended_tp() if ranks % ep == 0]
        self.tp_degrees = [tp for tp in sorted(given.get("tp", supported)) if self.stage_counts(tp)]

    def _allowed(self, name: str, values: Sequence[Any]) -> list[Any]:
        return [value for value in values if value in self._given.get(name, values)]

    def replicas(self, tp: int, pp: int) -> int:
        return self._cores // (tp * self._ep * pp)

    def stage_counts(self, tp: int) -> list[int]:
        if self._cores % (tp * self._ep):
            return []
        return [pp for pp in self._allowed("pp", divisors(self.replicas(tp, 1))) if self.batches(tp, pp)]

    def batches(self, tp: int, pp: int) -> list[int]:
        dp = self.replicas(tp, pp)
        if self._global_batch % dp or not self._allowed("dp", [dp]):
            return []
        samples = self._global_batch // dp
        accumulated = self._allowed("grad_accum", [count for count in divisors(samples) if count <= MAX_GRAD_ACCUM])
        return self._allowed("batch", sorted(samples // count for count in accumulated))

    def _zero_levels(self, tp: int, pp: int) -> list[int]:
        return sorted(self._given.get("zero", (0, 1, 3) if self.replicas(tp, pp) > 1 else (0,)))

    def _token_splits(self, tp: int) -> list[bool]:
        return sorted(self._given.get("sequence_parallel", (False, True) if tp * self._ep > 1 else (False,)))

    def start(self, tp: int, pp: int, batch: int) -> Layout:
        """Return the layout with the savings that cost little: sharded optimizer state, and split tokens."""
        recompute = self._allowed("recompute", _RECOMPUTE)[0]
        return self._valid(Layout(tp, pp, batch, 1, self._token_splits(tp)[-1], recompute))

    def _valid(self, layout: Layout) -> Layout:
        """Lower the batch and the level of sharding to the nearest that the layout's degrees allow."""

        def at_most(wanted: int, possible: list[int]) -> int:
            return max((value for value in possible if value <= wanted), default=possible[0])

        return layout._replace(
            batch=at_most(layout.batch, self.batches(layout.tp, layout.pp)),
            zero=at_most(layout.zero, self._zero_levels(layout.tp, layout.pp)),
        )

    def along(self, layout: Layout, name: str, *, upwards: bool) -> Iterator[Layout]:
        """Yield the layouts that differ in one option, the nearest first. Batches at least double or halve."""
        axes: dict[str, Sequence[Any]] = {
            "pp": self.stage_counts(layout.tp),
            "batch": self.batches(layout.tp, layout.pp),
            "zero": self._zero_levels(layout.tp, layout.pp),
            "sequence_parallel": self._token_splits(layout.tp),
            "recompute": self._allowed("recompute", _RECOMPUTE),
        }
        values = list(axes[name] if upwards else reversed(axes[name]))
        further = values[values.index(getattr(layout, name)) + 1 :]
        if name == "batch":
            further = [batch for batch in further if not layout.batch / 2 < batch < 2 * layout.batch] or further
        for value in further:
            yield self._valid(layout._replace(**{name: value}))

    def setting(self, layout: Layout) -> Setting:
        """Spell a layout as the options of `run`."""
        dp = self.replicas(layout.tp, layout.pp)
        return {
            "tp": layout.tp,
            "pp": layout.pp,
            "dp": dp,
            "batch": layout.batch,
            "grad_accum": self._global_batch // (dp * layout.batch),
            "zero": layout.zero,
            "sequence_parallel": layout.sequence_parallel,
            "recompute": layout.recompute,
        }
