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
"""This is vLLM's default limit. A GPU pays only for the sequences that are present, so it is always given this."""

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
    def _first_batch(self) -> int:
        if self._given_batch:
            return self._given_batch
        batch = MOST_BATCH if self.core_kind != "neuron" and self.model.generates else USUAL_BATCH
        users = self.model.service.traffic.users
        if users:  # More slots than a replica has users would stay empty.
            batch = min(batch, 1 << (ceil(users / self.setting["dp"]) - 1).bit_length())
        return batch

    def _promise(self, batch: int) -> tuple[float, ...]:
        sizing = self._tried[batch]
        if not sizing.deployment.fits:
            return 3, batch
        return (*sizing.promise, batch) if self.model.service.targets.given else (0, -batch)

    @property
    def sizing(self) -> Sizing:
        """Return the sizing at the best batch limit so far."""
        return self._tried[min(self._tried, key=self._promise)]

    def next_deployment(self, usd_to_beat: float) -> Deployment | None:
        """Start on the next batch limit that is worth trying, which is a neighbour of the best so far."""
        if self._refusal:
            return None
        batches = self._neighbours(usd_to_beat) if self._tried else [self._first_batch]
        batch = next((batch for batch in batches if batch not in self._tried and 1 <= batch <= MOST_BATCH), None)
        if not self._tried:
            batch = self._first_batch
        if batch is None:
            return None
        self._tried[batch] = Sizing(Deployment(self.model, self._options, batch))
        return self._tried[batch].deployment

    def _neighbours(self, usd_to_beat: float) -> list[int]:
        if self._given_batch:
            return []
        sizing = self.sizing
        batch = sizing.deployment.max_batch
        if not sizing.deployment.fits:
            return [batch // 2]
        if not self.model.service.targets.given:
            return []
        if self.model.generates and not sizing.deployment.server.has_static_shapes:
            return []
        if sizing.miss_when_alone:
            # A lone request's prefill is the same in any batch, as is a call of a model that does not generate.
            is_batch_to_blame = self.model.generates and sizing.miss_when_alone.measure != "ttft_s"
            return [batch // 2] if is_batch_to_blame else []
        if sizing.promise[:2] == (0, 1) or self.usd_per_hour > usd_to_beat:
            return []  # No other limit could make it the cheapest, or any cheaper.
        if self.model.generates:
            return [batch * 2, batch // 2]
        # A batch is padded to its longest request, so single requests may be quicker than any batch near the best.
        return [1, batch * 2, batch // 2]

    def row(self) -> PlanRow:
        sizing = None if self._refusal else self.sizing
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
