"""Find how many instances of a set-up a load needs, and how much more load they could take."""

from collections.abc import Callable
from functools import cached_property
from math import ceil, floor

from msgspec.structs import replace

from neuronscope.profiler.analysis.plan import Miss, PlanRow
from neuronscope.profiler.planning.deployment import SAMPLE_REQUESTS, Deployment, Outcome
from neuronscope.profiler.planning.traffic import REQUESTS
from neuronscope.traces.units import format_bytes, plural
from neuronscope.traces.vocabulary import vocabulary_of_kind

MOST_INSTANCES = 10_000
_EASY_UTILIZATION = 0.7
"""A set-up that no number of instances would help is shown at this share of its saturated rate, at most."""
_SCALE_TOLERANCE = 0.02
_MOST_LOWERINGS = 2000
"""So many steps of the tolerance bring any scale back to 1."""


class Sizing:
    """One deployment under its service's load. Without targets, it has one instance."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._traffic = deployment.service.traffic
        self._targets = deployment.service.targets
        self._offered_per_s = self._traffic.accepted_rate_per_s

    def replicas(self, instances: int) -> int:
        return instances * self.deployment.options.dp

    def saturated_per_s(self, instances: int) -> float:
        replicas = self.replicas(instances)
        return replicas * self.deployment.saturated(replicas).requests_per_s

    def is_overloaded(self, instances: int, scale: float = 1.0) -> bool:
        """Users wait for their answers, and so cannot overload a server. Nor can one short burst."""
        if self._offered_per_s is None or self.deployment.is_burst(self.replicas(instances)):
            return False
        return self._offered_per_s * scale >= self.saturated_per_s(instances) * (1 - 1e-9)

    def _outcome(self, instances: int, count: int, scale: float) -> Outcome:
        return self.deployment.serve(self.replicas(instances), count, scale)

    def holds(self, instances: int, count: int, scale: float = 1.0) -> bool:
        """Say whether the instances keep up with `scale` times the load, within any targets."""
        if self.is_overloaded(instances, scale):
            return False
        if not self._targets.given:
            return True
        return self._outcome(instances, count, scale).latencies.miss(self._targets) is None

    @cached_property
    def miss_when_alone(self) -> Miss | None:
        if not self._targets.given:
            return None
        miss = self.deployment.alone().latencies.miss(self._targets, is_alone=True)
        if miss and self._traffic.recording is not None:
            # A sample of a recording may have more than its share of the few long requests.
            return self.deployment.each_alone().latencies.miss(self._targets, is_alone=True)
        return miss

    @property
    def _most_instances(self) -> int:
        """Past this many, some replica would get no request."""
        recording = self._traffic.recording
        senders = self._traffic.users if recording is None else len(recording)
        return MOST_INSTANCES if senders is None else ceil(senders / self.deployment.options.dp)

    def instances_at(self, utilization: float) -> int:
        """Return the fewest instances that are busy for less than this share of the time."""
        if self._traffic.users:
            return ceil(self._traffic.users / self.replicas(1) / self.deployment.max_batch)
        needed = floor((self._offered_per_s or 0) / self.saturated_per_s(1) / utilization) + 1
        return min(needed, self._most_instances)

    @cached_property
    def likely_instances(self) -> int:
        """Find the number of instances from short simulations."""
        if not self._targets.given:
            return 1
        if self.miss_when_alone:
            return self.instances_at(_EASY_UTILIZATION)
        return _fewest(lambda count: self.holds(count, SAMPLE_REQUESTS), self.instances_at(1), self._most_instances)

    @cached_property
    def promise(self) -> tuple[float, ...]:
        """Of one set-up's batch limits, that with the least of this value is chosen."""
        if self.miss_when_alone:
            return 2, self.miss_when_alone.ratio
        instances = self.likely_instances
        if not self.holds(instances, SAMPLE_REQUESTS):
            return 1, instances
        tightest = self._outcome(instances, SAMPLE_REQUESTS, 1.0).latencies.tightest(self._targets)
        utilization = (self._offered_per_s or 0) / self.saturated_per_s(instances)
        return 0, instances, max(tightest.ratio if tightest else 0, utilization)

    @property
    def is_held_back_by_full_batches(self) -> bool:
        """One instance fewer would keep up, but miss the target for each token, which a lower batch limit may meet."""
        fewer = self.likely_instances - 1
        if self.miss_when_alone or not fewer or self.is_overloaded(fewer):
            return False
        miss = self._outcome(fewer, SAMPLE_REQUESTS, 1.0).latencies.miss(self._targets)
        return miss is not None and miss.measure == "tpot_s"

    @cached_property
    def instances(self) -> int:
        if not self._targets.given or self.miss_when_alone:
            return self.likely_instances
        return _fewest(lambda count: self.holds(count, REQUESTS), self.likely_instances, self._most_instances)

    @cached_property
    def likely_scale(self) -> float:
        """Find from short simulations by what factor the load could grow before the instances miss a target."""
        instances, users = self.instances, self._traffic.users
        least = most = 1.0
        if users:
            # Users past the slots only wait, which a target on the time between tokens would never notice.
            most = self.replicas(instances) * self.deployment.max_batch / users
        elif self._offered_per_s:
            most = self.saturated_per_s(instances) / self._offered_per_s
        while most > least * (1 + _SCALE_TOLERANCE):
            middle = (least * most) ** 0.5
            if self.holds(instances, SAMPLE_REQUESTS, middle):
                least = middle
            else:
                most = middle
        return least

    def _highest_scale(self) -> float:
        """Short simulations miss rare queues, so their factor is lowered until it holds in a whole one."""

        def lowered(steps: int) -> float:
            return max(self.likely_scale / (1 + _SCALE_TOLERANCE) ** (steps - 1), 1.0)

        return lowered(_fewest(lambda steps: self.holds(self.instances, REQUESTS, lowered(steps)), 1, _MOST_LOWERINGS))

    def _highest_rate_and_headroom(self, outcome: Outcome | None, miss: Miss | None) -> tuple[float | None, ...]:
        instances = self.instances
        saturated_per_s = self.saturated_per_s(instances)
        users = self._traffic.users
        rate_per_s = outcome.requests_per_s if users and outcome else self._offered_per_s
        if not self._targets.given:
            if rate_per_s is None:
                return saturated_per_s, None
            headroom = saturated_per_s / rate_per_s - 1
            return saturated_per_s, max(headroom, 0) if users else headroom
        if outcome is None or miss or rate_per_s is None:
            return None, None
        scale = self._highest_scale()
        if not users:
            return rate_per_s * scale, scale - 1
        most = self._outcome(instances, REQUESTS, scale)
        return most.requests_per_s, round(users * scale) / users - 1

    def _instances_at_slow_end(self, band: float) -> int | None:
        """Return how many instances hold when each step is at the slow end of its band, or None if none do."""
        slow = Sizing(self.deployment.at_slow_end(band))
        if slow.holds(self.instances, REQUESTS):
            return self.instances
        if not self._targets.given:
            return slow.instances_at(1)
        if slow.miss_when_alone or not slow.holds(slow.instances, REQUESTS):
            return None
        return max(slow.instances, self.instances + 1)

    def fill(self, row: PlanRow) -> PlanRow:
        """Fill in a row with the figures of the deployment, or with the reason that it does not fit."""
        deployment = self.deployment
        row = replace(
            row, peak_memory_bytes=deployment.needed_bytes, memory_capacity_bytes=deployment.memory.capacity_bytes
        )
        if not deployment.fits:
            return replace(row, reason=_why_it_does_not_fit(deployment))
        instances = self.instances
        outcome = None if self.is_overloaded(instances) else self._outcome(instances, REQUESTS, 1.0)
        miss = outcome.latencies.miss(self._targets) if outcome else None
        if miss or outcome is None:
            miss = self.miss_when_alone or miss
        shown = outcome or deployment.saturated(self.replicas(instances))
        costs = [one.cost for shape in sorted(shown.shapes) for one in deployment.passes(shape)]
        band = deployment.error_band(shown.shapes)

        requests_per_s = outcome.requests_per_s if outcome else self.saturated_per_s(instances)
        tokens_per_s = requests_per_s * shown.mean_output_tokens if deployment.model.generates else None
        device = deployment.device
        usd_per_hour = None if device.usd_per_hour is None else device.usd_per_hour * instances
        highest_per_s, headroom = self._highest_rate_and_headroom(outcome, miss)
        holds = outcome is not None and miss is None
        slow_end_instances = self._instances_at_slow_end(band) if holds and band is not None else None
        whole = self._traffic.whole()
        accepted = len(self._traffic.accepted(whole))
        return replace(
            row,
            fits=True,
            meets_target=holds if self._targets.given else None,
            instances=instances,
            replicas=self.replicas(instances),
            usd_per_hour=usd_per_hour,
            usd_per_million=None
            if usd_per_hour is None
            else usd_per_hour / 3600 / (tokens_per_s or requests_per_s) * 1e6,
            requests=accepted,
            refused_requests=len(whole) - accepted,
            requests_per_s=requests_per_s,
            output_tokens_per_s=tokens_per_s,
            is_overloaded=outcome is None,
            saturated_rate_per_s=self.saturated_per_s(instances),
            highest_rate_per_s=highest_per_s,
            headroom=headroom,
            error_band=band,
            holds_at_slow_end=None if band is None else slow_end_instances == instances,
            instances_at_slow_end=slow_end_instances,
            miss=miss,
            price_date=device.price_date,
            price_kind=device.price_kind,
            warnings=(*deployment.warnings, *dict.fromkeys(warning for cost in costs for warning in cost.warnings)),
            **(outcome.latencies._asdict() if outcome else {}),
        )


def _fewest(holds: Callable[[int], bool], guess: int, most: int) -> int:
    """Return the least number for which `holds` is true, or else `most`. It looks outward from a guess."""
    failing, passing = 0, min(guess, most)
    step = 1
    while not holds(passing):
        if passing == most:
            return most
        failing, passing = passing, min(passing + step, most)
        step *= 2
    step = 1
    while passing - failing > 1:
        middle = max(passing - step, (failing + passing) // 2)
        if holds(middle):
            passing = middle
        else:
            failing = middle
        step *= 2
    return passing


def _why_it_does_not_fit(deployment: Deployment) -> str:
    memory = deployment.memory
    core = vocabulary_of_kind(deployment.device.core_kind).core
    needs = format_bytes(deployment.needed_bytes)
    if memory.slot_bytes:
        slots = deployment.reserved_slots
        cache_size = format_bytes(slots * memory.slot_bytes)
        needs += f", with {cache_size} of cache for {plural(slots, 'request')} of {deployment.model.max_len:,} tokens"
    reason = f"It does not fit: its fullest {core} needs {needs}, and has {format_bytes(memory.capacity_bytes)}."
    if memory.fixed_bytes + memory.slot_bytes <= memory.capacity_bytes:
        return f"{reason} --max-batch {(memory.capacity_bytes - memory.fixed_bytes) // memory.slot_bytes} would fit."
    return reason
