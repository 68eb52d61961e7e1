"""A closer look at one set-up: where its time goes, how it answers other loads, and its main programs."""

from dataclasses import replace

import numpy as np

from neuronscope.profiler.analysis.plan import LoadPoint, PlanDetail, StepProgram
from neuronscope.profiler.planning.deployment import SAMPLE_REQUESTS, Deployment
from neuronscope.profiler.planning.history import History, Steps
from neuronscope.profiler.planning.load import Load, busiest_part
from neuronscope.profiler.planning.simulation import simulate
from neuronscope.profiler.planning.sizing import Sizing
from neuronscope.profiler.planning.step_times import CompiledSteps, DynamicSteps
from neuronscope.profiler.planning.traffic import Traffic
from neuronscope.profiler.running.step_shapes import StepShape

KEPT_STEPS = 20_000
KEPT_REQUESTS = 20_000
_UNPADDED_GROWTH = 16
"""Steps without padding are only a yardstick, so few of them are emulated."""
_CURVE_SHARES = (0.05, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97)
"""The curve has a point at each of these shares of the saturated rate, or of the slots for users."""


def detail_of(sizing: Sizing, *, is_shown: bool) -> PlanDetail:
    """Advice needs neither the padding nor the curve, so only a detail that is shown has them."""
    history = _history(sizing, finds_padding=is_shown)
    deployment = sizing.deployment
    curve = _curve(sizing) if is_shown else []
    return PlanDetail(server=deployment.server, history=history, curve=curve, programs=_programs(deployment, history))


def _whole_load(sizing: Sizing) -> Load:
    deployment = sizing.deployment
    traffic = deployment.service.traffic
    slots = sizing.replicas(sizing.instances) * deployment.max_batch
    if traffic.users:
        return traffic.closed_share(traffic.users, slots, 2 * SAMPLE_REQUESTS).load
    return busiest_part(traffic.whole(min(max(2 * SAMPLE_REQUESTS, 8 * slots), KEPT_REQUESTS)), KEPT_REQUESTS)


def _history(sizing: Sizing, *, finds_padding: bool) -> History:
    deployment = sizing.deployment
    server = deployment.server
    unpadded = None
    if finds_padding and server.has_static_shapes:
        unpadded = DynamicSteps(deployment.step_s, server, _UNPADDED_GROWTH)
    times = deployment.times(deployment.step_s)
    replicas = sizing.replicas(sizing.instances)
    return simulate(_whole_load(sizing), server, times, replicas, unpadded=unpadded, kept_steps=KEPT_STEPS)


def _curve(sizing: Sizing) -> list[LoadPoint]:
    deployment = sizing.deployment
    traffic = deployment.service.traffic
    replicas = sizing.replicas(sizing.instances)
    loads: list[tuple[Traffic, float | None]]
    if traffic.users:
        counts = {max(round(share * deployment.max_batch), 1) * replicas for share in (*_CURVE_SHARES, 1)}
        loads = [(replace(traffic, users=users), None) for users in sorted(counts)]
    elif traffic.accepted_rate_per_s:
        rates = [share * sizing.saturated_per_s(sizing.instances) for share in _CURVE_SHARES]
        loads = [(traffic.scaled(rate / traffic.accepted_rate_per_s), rate) for rate in rates]
    else:
        return []
    points = []
    for load, rate_per_s in loads:
        outcome = deployment.serve_other(load, replicas, 2 * SAMPLE_REQUESTS)
        points.append(LoadPoint(rate_per_s or outcome.requests_per_s, *outcome.latencies))
    return points


def _median_batch(steps: list[Steps]) -> int:
    """Return the batch size that the replicas do not exceed for half of their busy time."""
    runs = sorted(steps, key=lambda run: run.sequences)
    if not runs:
        return 1
    busy_s = np.cumsum([run.end_s - run.start_s for run in runs])
    return runs[int(np.searchsorted(busy_s, busy_s[-1] / 2))].sequences


def _typical_shapes(deployment: Deployment, history: History) -> list[StepShape]:
    """Return, for each phase, the shape that a step of the median size runs."""
    server = deployment.server
    sequences = _median_batch(history.steps)
    prompts = history.requests["prompt_tokens"]
    prompt_tokens = int(np.median(prompts))
    output_so_far = int(np.median(history.requests["output_tokens"])) // 2
    length = prompt_tokens + output_so_far
    # A batch is padded to its longest request. Half of all batches of n have none past this quantile.
    longest_prompt = int(np.quantile(prompts, 0.5 ** (1 / sequences)))
    width = min(prompt_tokens, server.chunk_tokens or prompt_tokens)
    decodes = history.requests["output_tokens"].max() > 1

    if not server.has_static_shapes:
        # The simulation interpolates between other sizes, whose time may divide quite differently.
        if not deployment.model.generates:
            return [StepShape("forward", deployment.model.fixed_batch or sequences, longest_prompt)]
        prefill, decode = StepShape("prefill", 1, width, width), StepShape("decode", sequences, 1, length)
        return [prefill, decode] if decodes else [prefill]

    shapes = []

    def note(shape: StepShape) -> float:
        shapes.append(shape)
        return 1.0

    times = CompiledSteps(note, server)
    if not deployment.model.generates:
        times.forward_s(sequences, longest_prompt)
    else:
        times.prefill_s(width, 0)
        if decodes:
            times.decode_s(sequences, length, longest_prompt + output_so_far)
    return shapes


def _programs(deployment: Deployment, history: History) -> list[StepProgram]:
    programs = []
    for shape in _typical_shapes(deployment, history):
        for one in deployment.passes(shape):
            name = f"{one.shape.describe()}, batch {one.shape.batch}"
            if one.costs is deployment.model.draft_costs:
                name = f"draft's {name}"
            programs.append(StepProgram(name, one.costs.program(one.options, one.shape)[1]))
    return programs
