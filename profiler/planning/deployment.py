"""One set-up of a model with one batch limit: its memory, the times of its steps, and how it serves a load."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.profiler.analysis.serving import Latencies, latencies_of
from neuronscope.profiler.generation.acceptance import expected_tokens
from neuronscope.profiler.planning.overhead import OVERHEAD_BAND, SAMPLING_PASSES
from neuronscope.profiler.planning.pooled_costs import PooledCosts
from neuronscope.profiler.planning.served_model import ServedModel
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.simulation import tally
from neuronscope.profiler.planning.step_times import CompiledSteps, DynamicSteps, ShapeTime, StepTimes
from neuronscope.profiler.planning.traffic import Share, Traffic
from neuronscope.profiler.running.step_costs import StepCost
from neuronscope.profiler.running.step_shapes import StepShape, buckets_below
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.options import device_for
from neuronscope.traces.settings.options import Options

SAMPLE_REQUESTS = 1000
"""This many requests are enough for a mean rate, and for a first look at a set-up."""
_LEAST_LASTING_REQUESTS = 50
_LASTING_LATENCIES = 10
"""A recording that spans this many times a lone request's latency is long enough for a queue to settle or grow."""


class Pass(NamedTuple):
    """A program that a step runs, and how often."""

    costs: PooledCosts
    options: Options
    shape: StepShape
    calls: int = 1

    @property
    def cost(self) -> StepCost:
        return self.costs.cost(self.options, self.shape)


class Memory(NamedTuple):
    """The memory of a replica's fullest core."""

    fixed_bytes: int
    """This is what the weights and the largest step's activations take."""
    slot_bytes: int
    """The cache of one request of `max_len` tokens takes this much."""
    capacity_bytes: int


class Outcome(NamedTuple):
    """How some replicas served a load."""

    latencies: Latencies
    requests_per_s: float
    mean_output_tokens: float
    shapes: set[StepShape]


class Deployment:
    def __init__(self, model: ServedModel, options: Options, max_batch: int, slow_band: float | None = None) -> None:
        """With `slow_band`, each step is at the slow end of its own error band, or of that one if it has none."""
        self._slow_band = slow_band
        self.model = model
        self.service = model.service
        if model.generates:
            options = replace(options, sampling=options.sampling or "device")
        self.options = options
        self.max_batch = max_batch
        self.device = device_for(options)
        self._is_static = core_of(self.device).needs_static_shapes

    def passes(self, shape: StepShape) -> list[Pass]:
        """List the programs of one step. With a draft, a decode step is its guesses and the target's check of them."""
        model, speculation = self.model, self.service.speculation
        if model.draft_costs is None or speculation is None:
            return [Pass(model.costs, self.options, shape)]
        draft = Pass(model.draft_costs, replace(self.options, keep=None), shape)  # --keep names the target's modules.
        if shape.phase == "prefill":
            return [Pass(model.costs, self.options, shape), draft]
        check = shape._replace(width=speculation.guesses + 1)
        return [Pass(model.costs, self.options, check), draft._replace(calls=speculation.guesses)]

    def step_s(self, shape: StepShape) -> float:
        time_s = self.host_s(shape) + sum(one.calls * one.cost.time_s for one in self.passes(shape))
        if self._slow_band is None:
            return time_s
        return time_s * (1 + (self.error_band([shape]) or self._slow_band))

    def host_s(self, shape: StepShape) -> float:
        """Return the server's own time in a step, less what it takes for each sequence that is present."""
        if shape.phase == "forward":
            return 0.0
        # With static shapes, a prefill was measured to cost the host as much as a decode step of the whole batch.
        time_s = (self.max_batch if self._is_static else shape.batch) * self._sampling_s(shape)
        if shape.phase == "prefill" or self._is_static:
            time_s += self.service.overhead.step_us / 1e6  # A draft's guesses and their check are one step.
        return time_s

    def _sampling_s(self, shape: StepShape) -> float:
        """Return the time in which the host goes once over one sequence's logits of a step."""
        if self.options.sampling != "host":
            return 0.0
        logits = sum(
            one.calls * (one.shape.width if shape.phase == "decode" else 1) * one.costs.graphs.vocabulary
            for one in self.passes(shape)
        )
        return logits * self.service.overhead.host_logit_ns / 1e9

    @property
    def warnings(self) -> tuple[str, ...]:
        """Measurements contradict the simulation in these ways, each of which costs it its error band."""
        if self._is_static and self.service.chunk_tokens:
            return ("on Neuron, a measured server took about 1.5 times as long as this over a prompt in chunks.",)
        return ()

    def error_band(self, shapes: Iterable[StepShape]) -> float | None:
        """Return the widest of these steps' bands. Each mixes its programs' and the server's, by their times."""
        if self.warnings:
            return None
        widest = 0.0
        for shape in shapes:
            time_s = self.host_s(shape)
            error_s = time_s * OVERHEAD_BAND
            for one in self.passes(shape):
                cost = one.cost
                if cost.error_band is None:
                    return None
                time_s += one.calls * cost.time_s
                error_s += one.calls * cost.time_s * cost.error_band
            widest = max(widest, error_s / time_s)
        return round(widest, 3)

    def at_slow_end(self, band: float) -> "Deployment":
        return Deployment(self.model, self.options, self.max_batch, slow_band=band)

    @property
    def largest_shape(self) -> StepShape:
        """A server is sized by this step, which holds the most activations."""
        max_len = self.model.max_len
        if not self.model.generates:
            return StepShape("forward", self.max_batch, max_len)
        return StepShape("prefill", 1, min(self.service.chunk_tokens or max_len, max_len), max_len)

    @cached_property
    def memory(self) -> Memory:
        costs = [one.cost for one in self.passes(self.largest_shape)]
        slot_bytes = sum(cost.cache_bytes for cost in costs)
        return Memory(sum(cost.peak_bytes for cost in costs) - slot_bytes, slot_bytes, costs[0].capacity_bytes)

    @property
    def reserved_slots(self) -> int:
        """Static shapes set aside a whole slot for each of the batch. A paged cache needs room for only one."""
        return self.max_batch if self._is_static else 1

    @property
    def needed_bytes(self) -> int:
        return self.memory.fixed_bytes + self.reserved_slots * self.memory.slot_bytes

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.memory.capacity_bytes

    @cached_property
    def server(self) -> Server:
        service, max_len, memory = self.service, self.model.max_len, self.memory
        cache_tokens = None
        if self.model.generates and self._is_static:
            cache_tokens = self.max_batch * max_len
        elif self.model.generates and memory.slot_bytes:
            cache_tokens = (memory.capacity_bytes - memory.fixed_bytes) * max_len // memory.slot_bytes
        speculation = service.speculation
        sampling_s = SAMPLING_PASSES * self._sampling_s(StepShape("decode", 1, 1, max_len))
        if self._slow_band is not None:
            sampling_s *= 1 + OVERHEAD_BAND
        return Server(
            max_batch=self.max_batch,
            max_len=max_len,
            has_static_shapes=self._is_static,
            buckets=buckets_below(max_len) if service.buckets is None else service.buckets,
            chunk_tokens=service.chunk_tokens,
            has_prefix_cache=service.has_prefix_cache,
            cache_tokens=cache_tokens,
            tokens_per_step=expected_tokens(speculation.acceptance, speculation.guesses) if speculation else 1.0,
            sampling_s=sampling_s,
        )

    def times(self, time_s: ShapeTime) -> StepTimes:
        return CompiledSteps(time_s, self.server) if self._is_static else DynamicSteps(time_s, self.server)

    def foresee(self, shapes: set[StepShape]) -> None:
        for shape in sorted(shapes):
            for one in self.passes(shape):
                one.costs.foresee(one.options, one.shape)

    def likely_shapes(self) -> set[StepShape]:
        """Find the shapes that a busy replica runs, by simulating one without their real times."""
        share = self.service.traffic.closed_share(self.max_batch, self.max_batch, count=0)
        return self._serve([share], lambda _: 1.0).shapes

    def _once(self, question: Hashable, answer: Callable[[], Outcome]) -> Outcome:
        steps = tuple(one.costs.key_of(one.options, one.shape) for one in self.passes(self.largest_shape))
        key = (steps, self.max_batch, self._slow_band, question)
        if key not in self.model.outcomes:
            self.model.outcomes[key] = answer()
        outcome: Outcome = self.model.outcomes[key]
        return outcome

    def serve(self, replicas: int, count: int, scale: float = 1.0) -> Outcome:
        """Simulate `scale` times the service's load, in about `count` requests. The replicas must keep up with it."""
        traffic = self.service.traffic
        return self._once((replicas, count, scale), lambda: self.serve_other(traffic.scaled(scale), replicas, count))

    def serve_other(self, traffic: Traffic, replicas: int, count: int) -> Outcome:
        shares = traffic.shares(replicas, self.max_batch, count)
        outcome = self._serve(shares, self.step_s)
        offered_per_s = traffic.accepted_rate_per_s
        if offered_per_s is None:
            return outcome
        if self.is_burst(replicas):
            return outcome._replace(requests_per_s=min(outcome.requests_per_s, offered_per_s))
        # A lasting load is served as fast as it arrives. The wait for its last answers is no part of that rate.
        return outcome._replace(requests_per_s=offered_per_s)

    def is_burst(self, replicas: int) -> bool:
        """A burst ends before any steady state: it has few requests, or a brief spell that fits the slots."""
        recording = self.service.traffic.recording
        if recording is None or len(recording) >= max(_LEAST_LASTING_REQUESTS, replicas * self.max_batch):
            return False
        if len(recording) < _LEAST_LASTING_REQUESTS or recording.rate_per_s is None:
            return True
        return len(recording) / recording.rate_per_s < _LASTING_LATENCIES / self.alone().requests_per_s

    def saturated(self, replicas: int) -> Outcome:
        """Simulate one of that many replicas while a request waits for each slot that comes free."""
        return self._closed(self.max_batch, replicas if self.service.has_prefix_cache else 1)

    def alone(self) -> Outcome:
        """Simulate requests that each have a replica to themselves."""
        return self._closed(1, 1)

    def each_alone(self) -> Outcome:
        """Simulate every request of the load, and not only a sample, on a replica of its own."""
        traffic = self.service.traffic
        load = dataclasses.replace(traffic.accepted(traffic.whole()), arrival_s=None, users=1, prefix_blocks=None)
        return self._once("each alone", lambda: self._serve([Share(load, range(len(load)))], self.step_s))

    def _closed(self, users: int, sharing: int) -> Outcome:
        def answer() -> Outcome:
            share = self.service.traffic.closed_share(users, users, SAMPLE_REQUESTS, sharing)
            return self._serve([share], self.step_s)

        return self._once((users, sharing), answer)

    def _serve(self, shares: list[Share], time_s: Callable[[StepShape], float]) -> Outcome:
        shapes = set()

        def noted_time_s(shape: StepShape) -> float:
            shapes.add(shape)
            return time_s(shape)

        times = self.times(noted_time_s)
        groups = [tally(share, self.server, times) for share in shares]
        rates = [share.copies * group.rate_per_s(share.load.users) for share, group in zip(shares, groups, strict=True)]
        tokens_per_s = sum(
            rate * group.output_tokens / group.requests for rate, group in zip(rates, groups, strict=True)
        )
        return Outcome(
            latencies=latencies_of(groups, rates),
            requests_per_s=sum(rates),
            mean_output_tokens=tokens_per_s / sum(rates),
            shapes=shapes,
        )
