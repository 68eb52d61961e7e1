"""One set-up in a search, and the choice of its batch limit."""

from math import ceil, inf

from msgspec.structs import replace

from neuronscope.profiler.analysis.plan import PlanRow
from neuronscope.profiler.planning.deployment import Deployment
from neuronscope.profiler.planning.served_model import ServedModel
from neuronscope.profiler.planning.sizing import Sizing
from neuronscope.profiler.sweep.points import Setting, core_kind_of, given_options, options_for
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.settings.options import Options

USUAL_BATCH = 32
MOST_BATCH = 256
"""This is vLLM's default limit. A GPU pays only for the sequences that are present, so its search starts here."""
_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, MOST_BATCH)
"""These limits are searched: first the powers of two, and then those between."""
_FAR_MISS = 1.4
"""If a lone request misses its target by this factor, the least batch is tried next, to see whether any would do."""
_FINER_SAVING = 0.2
"""A limit between two powers of two is taken to save at most this share of the instances, or else one of them."""

Market = tuple[str, bool]
"""Costs rule each other out only within a kind of core, and either at Capacity Block prices or not."""


class Candidate:
    """A set-up with the batch limits that were tried on it. `max_batch` is None where one is to be chosen."""

    def __init__(self, model: ServedModel, setting: Setting, max_batch: int | None) -> None:
        self.model = model
        self.setting = {name: value for name, value in setting.items() if value is not None}
        self.instance: str = setting["instance"]
        self.core_kind = core_kind_of(setting)
        self.usd_per_hour = inf
        """This is the price of one instance, which is infinite if it is unknown."""
        self.market: Market = (self.core_kind, False)
        self._given_batch = max_batch or model.fixed_batch
        self._tried: dict[int, Sizing] = {}
        self._refusal: str | None = None
        try:
            self._options = parse_options(options_for(Options, setting), model.costs.graphs.stored_options)
            device = device_for(self._options)
            self.usd_per_hour = inf if device.usd_per_hour is None else device.usd_per_hour
            self.market = (self.core_kind, device.price_kind == "Capacity Block")
        except NeuronscopeError as error:
            self._refusal = str(error)

    def refuse(self, reason: str) -> None:
        self._refusal = reason

    @property
    def _pays_only_for_present(self) -> bool:
        return self.core_kind != "neuron" and self.model.generates

    @property
    def _first_batch(self) -> int:
        if self._given_batch:
            return self._given_batch
        batch = MOST_BATCH if self._pays_only_for_present else USUAL_BATCH
        users = self.model.service.traffic.users
        if users:  # More slots than a replica has users would stay empty.
            batch = min(batch, 1 << (ceil(users / self.setting["dp"]) - 1).bit_length())
        return batch

    def _promise(self, batch: int) -> tuple[float, ...]:
        sizing = self._tried[batch]
        if not sizing.deployment.fits:
            return 3, batch
        if not self.model.service.targets.given:
            return 0, -batch
        if self._pays_only_for_present:  # A limit that saves no instance would only keep requests waiting.
            return (*sizing.promise[:2], -batch)
        return (*sizing.promise, batch)

    @property
    def sizing(self) -> Sizing:
        """Return the sizing at the best batch limit so far."""
        return self._tried[min(self._tried, key=self._promise)]

    @property
    def likely_usd_per_hour(self) -> float:
        """This is the cost of the plan at the best batch limit so far. It is infinite unless the plan can be used."""
        if self._refusal or not self.model.service.targets.given:
            return inf
        deployment = self.sizing.deployment
        if not deployment.fits or self.sizing.promise[0] or not deployment.device.supports_tp(deployment.options.ranks):
            return inf
        return self.sizing.likely_instances * self.usd_per_hour

    def next_deployment(self, usd_to_beat: float, *, is_fine: bool = False) -> Deployment | None:
        """Start on the next batch limit that is worth trying. With `is_fine`, it need not be a power of two."""
        if self._refusal:
            return None
        if self._tried:
            batches = self._neighbours(usd_to_beat, is_fine=is_fine)
            batch = next((batch for batch in batches if batch in _BATCHES and batch not in self._tried), None)
        else:
            batch = self._first_batch
        if batch is None:
            return None
        self._tried[batch] = Sizing(Deployment(self.model, self._options, batch))
        return self._tried[batch].deployment

    def _neighbours(self, usd_to_beat: float, *, is_fine: bool) -> list[int]:
        if self._given_batch:
            return []
        sizing = self.sizing
        batch = sizing.deployment.max_batch
        if not sizing.deployment.fits:
            return [] if self._pays_only_for_present else [batch // 2]
        if not self.model.service.targets.given:
            return []
        miss = sizing.miss_when_alone
        if miss:
            # A lone request pays for a larger batch only in decode steps with static shapes.
            if not self.model.generates or self._pays_only_for_present or miss.measure == "ttft_s":
                return []
            return [1 if miss.ratio > _FAR_MISS else batch // 2]
        if sizing.promise[:2] == (0, 1) or self.usd_per_hour > usd_to_beat:
            return []  # No other limit could make it the cheapest, or any cheaper.
        if self._pays_only_for_present:
            lowest = min(self._tried)
            return _around(lowest)[:1] if lowest > 1 and self._tried[lowest].is_held_back_by_full_batches else []
        if is_fine:
            instances = sizing.likely_instances
            least_instances = min(instances - 1, instances * (1 - _FINER_SAVING))
            return _around(batch) if least_instances * self.usd_per_hour < usd_to_beat else []
        if self.model.generates:
            return [batch * 2, batch // 2]
        # A batch is padded to its longest request, so single requests may be quicker than any batch near the best.
        return [1, batch * 2, batch // 2]

    def _confirmed_sizing(self) -> Sizing:
        """Of the limits that need the fewest instances in a whole simulation, return that with the most headroom.

        On a GPU it is the highest, since a limit that saves no instance would only keep requests waiting.
        """
        best = self.sizing
        if not best.deployment.fits or not self.model.service.targets.given or best.promise[0]:
            return best
        most = max(best.instances, best.likely_instances)  # A whole simulation may need fewer than a short one.
        near = [sizing for batch, sizing in self._tried.items() if self._promise(batch)[:2] <= (0, most)]
        instances = min(sizing.instances for sizing in near)
        fewest = [sizing for sizing in near if sizing.instances == instances]
        if len(fewest) == 1 or self._pays_only_for_present:
            return max(fewest, key=lambda sizing: sizing.deployment.max_batch)
        return max(fewest, key=lambda sizing: (sizing.likely_scale, sizing is best))

    def row(self) -> PlanRow:
        """End the search, and return the row of the batch limit that it chose."""
        sizing = None if self._refusal else self._confirmed_sizing()
        if sizing:
            self._tried = {sizing.deployment.max_batch: sizing}
        options = given_options(self.setting) | {
            "max_batch": sizing.deployment.max_batch if sizing else self._first_batch
        }
        service = self.model.service
        row = PlanRow(
            args=as_flags(options | service.flags),
            meets_target=False if service.targets.given else None,
            core_kind=self.core_kind,
            options=options,
            reason=self._refusal,
        )
        if sizing is None:
            return row
        deployment = sizing.deployment
        return sizing.fill(replace(row, is_tp_supported=deployment.device.supports_tp(deployment.options.ranks)))


def _around(batch: int) -> list[int]:
    """Return the searched limits next to one, from the lower."""
    position = _BATCHES.index(batch)
    return [_BATCHES[near] for near in (position - 1, position + 1) if 0 <= near < len(_BATCHES)]
