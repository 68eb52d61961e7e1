"""One set-up of a model with one batch limit: its memory, the times of its steps, and how it serves a load."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.profiler.analysis.serving import Latencies, latencies_of, rate_of_recording, rate_of_users
from neuronscope.profiler.generation.acceptance import expected_tokens
from neuronscope.profiler.planning.served_model import ServedModel
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.simulation import simulate
from neuronscope.profiler.planning.step_costs import StepCost, StepCosts
from neuronscope.profiler.planning.step_times import CompiledSteps, DynamicSteps, ShapeTime, StepTimes
from neuronscope.profiler.planning.traffic import Share, Traffic
from neuronscope.profiler.running.step_shapes import StepShape, buckets_below
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.options import device_for
from neuronscope.traces.settings.options import Options

SAMPLE_REQUESTS = 1000
"""This many requests are enough for a mean rate, and for a first look at a set-up."""


class Pass(NamedTuple):
    """A program that a step runs, and how often."""

    costs: StepCosts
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
    requests: int
    """This many were simulated."""
    requests_per_s: float
    mean_output_tokens: float
    shapes: set[StepShape]


class Deployment:
    def __init__(self, model: ServedModel, options: Options, max_batch: int) -> None:
        self.model = model
        self.service = model.service
        if model.generates:
            options = replace(options, sampling=options.sampling or "device")
        self.options = options
        self.max_batch = max_batch
        self.device = device_for(options)
        self._is_static = core_of(self.device).needs_static_shapes
        self._saturated: dict[int, Outcome] = {}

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
        overhead = self.service.overhead
        waits_for_server = shape.phase == "prefill" or (shape.phase == "decode" and self._is_static)
        time_s = overhead.step_us / 1e6 if waits_for_server else 0.0
        for one in self.passes(shape):
            pass_s = one.cost.time_s
            if self.options.sampling == "host":
                tokens = shape.batch * (one.shape.width if shape.phase == "decode" else 1)
                pass_s += tokens * one.costs.graphs.vocabulary * overhead.host_logit_ns / 1e9
            time_s += one.calls * pass_s
        return time_s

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
        return Server(
            max_batch=self.max_batch,
            max_len=max_len,
            has_static_shapes=self._is_static,
            buckets=buckets_below(max_len) if service.buckets is None else service.buckets,
            chunk_tokens=service.chunk_tokens,
            has_prefix_cache=service.has_prefix_cache,
            cache_tokens=cache_tokens,
            tokens_per_step=expected_tokens(speculation.acceptance, speculation.guesses) if speculation else 1.0,
        )

    def times(self, time_s: ShapeTime) -> StepTimes:
        return CompiledSteps(time_s, self.server) if self._is_static else DynamicSteps(time_s, self.server)

    def foresee(self, shapes: set[StepShape]) -> None:
        for shape in sorted(shapes):
            for one in self.passes(shape):
                one.costs.foresee(one.options, [one.shape])

    def likely_shapes(self) -> set[StepShape]:
        """Find the shapes that a busy replica runs, by simulating one without their real times."""
        share = self.service.traffic.closed_share(self.max_batch, self.max_batch, count=0)
        return self._serve([share], lambda _: 1.0).shapes

    def serve(self, traffic: Traffic, replicas: int, count: int, slowdown: float = 1.0) -> Outcome:
        """Simulate a load that the replicas can keep up with, in about `count` requests."""
        shares = traffic.shares(replicas, self.max_batch, count)
        outcome = self._serve(shares, lambda shape: self.step_s(shape) * slowdown)
        if traffic.rate_per_s is None:
            return outcome
        return outcome._replace(requests_per_s=traffic.accepted_rate_per_s or 0)

    def saturated(self, replicas: int) -> Outcome:
        """Simulate one of that many replicas while a request waits for each slot that comes free."""
        sharing = replicas if self.service.has_prefix_cache else 1
        if sharing not in self._saturated:
            share = self.service.traffic.closed_share(self.max_batch, self.max_batch, SAMPLE_REQUESTS, sharing)
            self._saturated[sharing] = self._serve([share], self.step_s)
        return self._saturated[sharing]

    def alone(self) -> Outcome:
        """Simulate requests that each have a replica to themselves."""
        return self._serve([self.service.traffic.closed_share(1, 1, SAMPLE_REQUESTS)], self.step_s)

    def _serve(self, shares: list[Share], time_s: Callable[[StepShape], float]) -> Outcome:
        shapes = set()

        def noted_time_s(shape: StepShape) -> float:
            shapes.add(shape)
            return time_s(shape)

        times = self.times(noted_time_s)
        groups, rates = [], []
        for share in shares:
            requests = simulate(share.load, self.server, times, share.replicas).requests[share.counted]
            users = share.load.users
            groups.append(requests)
            rates.append(share.copies * (rate_of_users(users, requests) if users else rate_of_recording(requests)))
        tokens_per_s = sum(rate * group["output_tokens"].mean() for rate, group in zip(rates, groups, strict=True))
        return Outcome(
            latencies=latencies_of(groups, rates),
            requests=sum(len(share.load) for share in shares),
            requests_per_s=sum(rates),
            mean_output_tokens=float(tokens_per_s / sum(rates)),
            shapes=shapes,
        )
