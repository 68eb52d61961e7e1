"""A program's headline and its main figures, in words."""

from neuronscope.profiler.analysis.activities import Activity, skipped_attention_flops
from neuronscope.profiler.analysis.causes import (
    bound_times,
    busiest_lane,
    fallback_s,
    limiter_times,
    unclassified_share,
)
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.recorded import idle_share, inferred_kinds, uncounted_matmuls_s
from neuronscope.profiler.analysis.summary import core_mbu, stated_mbu
from neuronscope.profiler.analysis.training import is_training, training_figures, training_run
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.settings.workload import Workload
from neuronscope.traces.units import (
    UNKNOWN,
    format_bandwidth,
    format_bytes,
    format_flops,
    format_number,
    format_seconds,
    format_share,
    format_usd,
    plural,
)
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.wording import recorded as recorded_wording
from neuronscope.viewer.wording import training as training_wording
from neuronscope.viewer.wording.figures import Figure
from neuronscope.viewer.wording.labels import BOUND_NAMES
from neuronscope.viewer.wording.prices import describe_price

_MEASURED_BOUNDS = BOUND_NAMES | {"overhead": "idle or overhead"}
_NOTABLE_FLOPS_SHARE = 0.01
"""Less than this share of the FLOPs does not show in MFU's two digits."""


def verdict(program: ProgramTables) -> str:
    """Return a headline such as "Fits. 4.1 ms a token; 71% of it is streaming weights"."""
    workload = program.record.workload
    if workload is None:
        return recorded_wording.step_verdict(program.record) or _measured_verdict(program)
    if not program.whole_s:
        return "The program does no work."
    fit = "Does not fit" if program.exceeds_memory else "Fits"
    latency = f"{format_seconds(program.whole_s)} {_describe_call(workload)}"
    activity = program.largest_activity
    name = vocabulary_of(program.record).activity(activity.value)
    return f"{fit}. {latency}; {format_share(program.activity_share(activity))} of it is {name}."


def describe_bounds(program: ProgramTables) -> str | None:
    """Say how much of the device's time is memory-bound and compute-bound, if either is known.

    The wait for the host is added, and so is a pipeline's idle time, unless the headline already gives it.
    """
    parts = [part for part in bound_times(program) if part.name in ("memory", "compute")]
    if not parts:
        return None
    first, *others = sorted(parts, key=lambda part: -part.share)
    sentence = f"{format_share(first.share)} of the device's time is {BOUND_NAMES[first.name]}"
    for other in others:
        sentence += f", and {format_share(other.share)} is {BOUND_NAMES[other.name]}"
    if program.record.measured and program.record.knows_host:
        sentence = ". ".join([sentence, *recorded_wording.remarks_on_bounds(program)])
    if not program.record.measured and (waited_s := fallback_s(program)):
        device = format_seconds(program.summary.device_time_s)
        sentence += f". For {format_seconds(waited_s)} of its {device}, the device waits for the host"
    bubble_share = program.activity_share(Activity.BUBBLES) if program.stages else 0
    if bubble_share and program.largest_activity is not Activity.BUBBLES:
        whole = "step" if is_training(program.record) else "latency"
        sentence += f". The stages idle for {format_share(bubble_share)} of the {whole}"
    return f"{sentence}."


def explain_shares(program: ProgramTables) -> str:
    """Say what the shares of operators and modules are taken of."""
    if program.record.measured:
        return f"Shares are of the {format_seconds(program.work_s)} on the device."
    latency = format_seconds(program.whole_s)
    if program.stages:
        return (
            f"Shares are of the latency on all stages, {len(program.stages)} × {latency}. "
            "An operator's figures cover all microbatches."
        )
    return f"Shares are of the latency, {latency}, of which {format_seconds(program.work_s)} is on the device."


def _describe_call(workload: Workload) -> str:
    """Say what one call achieves, in words that follow its time."""
    if workload.phase == "decode":
        return f"to check {workload.seq} tokens" if workload.seq else "a token"
    if workload.phase == "prefill":
        return "to the first token"
    if workload.phase == "train":
        return "a step"
    return "a call"


def _measured_verdict(program: ProgramTables) -> str:
    knows_host = program.record.knows_host
    lanes = vocabulary_of(program.record).lanes
    whole = f"{format_seconds(program.whole_s)} {'recorded' if knows_host else 'on the device'}"
    if program.has_operators and program.record.device_ns:
        if knows_host and program.record.host_ns:
            busy_s = program.summary.device_time_s * (1 - idle_share(program))
            return f"{whole}; the device is busy for {format_seconds(busy_s)} of it."
        names = _MEASURED_BOUNDS if knows_host else _measured_limiters(lanes)
        parts = bound_times(program) if knows_host else limiter_times(program)
        main = max(parts, key=lambda part: part.time_s)
        return f"{whole}; {format_share(main.share)} of it is {names.get(main.name, main.name)}."
    busiest = busiest_lane(program)
    if busiest is None:
        return f"{whole}."
    return f"{whole}; {lanes[busiest.lane]} is busy for {format_share(busiest.share)} of it."


def _measured_limiters(lanes: dict[str, str]) -> dict[str, str]:
    waits = {lane: f"waiting for {name}" for lane, name in lanes.items()}
    return waits | {"dma": f"{lanes['dma']} alone", "overhead": "idle or overhead"}


def describe_unclassified(program: ProgramTables) -> str | None:
    """Warn of measured time that has no known cause, if there is any."""
    share = unclassified_share(program)
    if share is None:
        return None
    sentence = f"{format_share(share)} of the operators' time has no known bound, and its FLOPs may be missing."
    kinds = [f"{format_seconds(kind.unbound_s)} is {kind.kind}" for kind in inferred_kinds(program) if kind.unbound_s]
    return f"{sentence} Of it, by the kernels' names, {' and '.join(kinds)}." if kinds else sentence


def describe_busy(program: ProgramTables) -> str:
    names = vocabulary_of(program.record).lanes
    lanes = [f"{names[lane]} {format_share(share)}" for lane, share in program.busy_shares.items()]
    return " · ".join(lanes) if lanes else UNKNOWN


def describe_band(record: ProgramRecord) -> str:
    """Give an estimate's error band, or say what a measured time covers."""
    if record.measured:
        return "the whole recording" if record.knows_host else "the host was not recorded"
    return "not validated" if record.error_band is None else f"±{record.error_band:.0%}"


def explain_band(record: ProgramRecord) -> str:
    if record.measured:
        return "These times were measured, not emulated."
    if record.error_band is None:
        return f"Not validated: {record.error_band_basis}."
    return f"The error band is {describe_band(record)}: {record.error_band_basis}."


def describe_queueing(record: ProgramRecord) -> str:
    """Say what the throughput assumes."""
    if record.measured:
        return "the file counts no samples"
    pace = "one step at a time" if record.queued_ns is None else "with requests queued"
    return pace if record.replicas == 1 else f"{record.replicas} replicas, {pace}"


def figure_rows(program: ProgramTables) -> list[Figure]:
    figures = [
        latency_figure(program),
        throughput_figure(program),
        cost_figure(program),
        run_figure(program),
        mfu_figure(program),
        mbu_figure(program),
        _memory_figure(program),
    ]
    return [figure for figure in figures if figure is not None]


def latency_figure(program: ProgramTables) -> Figure:
    step = recorded_wording.step_figure(program)
    if step:
        return step
    remark = f"{describe_band(program.record)}; {format_seconds(program.summary.device_time_s)} on the device"
    name = "Step time" if is_training(program.record) else "Latency"
    return Figure(name, format_seconds(program.summary.latency_s), remark)


def throughput_figure(program: ProgramTables) -> Figure:
    training = training_figures(program)
    if training:
        return training_wording.throughput_figure(training, program.record)
    summary = program.summary
    value = UNKNOWN
    if summary.throughput_per_s is not None:
        value = f"{format_number(summary.throughput_per_s)} {summary.throughput_unit}/s"
    return Figure("Throughput", value, describe_queueing(program.record))


def cost_figure(program: ProgramTables) -> Figure:
    """Return the cost, with the price that it rests on as its remark."""
    record = program.record
    hardware = record.hardware
    if record.measured:
        return Figure("Cost", UNKNOWN)
    if hardware.usd_per_hour is None:
        return Figure("Cost", UNKNOWN, f"{hardware.instance} has no known price")
    price = describe_price(hardware)
    if record.options and record.options.nodes > 1:
        price += f" for {record.options.nodes:,} nodes"
    training = training_figures(program)
    if training and record.idle_cores:
        price += f", which pays for {plural(record.idle_cores, f'idle {vocabulary_of(record).core}')} too"
    if training and training.tokens_per_s:
        return Figure("Cost", format_usd(training.usd_per_million_tokens), f"per million tokens, at {price}")
    return Figure("Cost", format_usd(program.summary.usd_per_million), f"per million {record.unit}, at {price}")


def run_figure(program: ProgramTables) -> Figure | None:
    """Return the time and cost of `--tokens`, if that was given."""
    run = training_run(program.record)
    return training_wording.run_figure(run, describe_band(program.record)) if run else None


def mfu_figure(program: ProgramTables) -> Figure:
    summary = program.summary
    remark = ""
    if summary.model_flops is not None:
        remark = f"{format_flops(summary.model_flops)} of model arithmetic"
        skipped_flops = 0 if program.record.measured else skipped_attention_flops(program.ops)
        if skipped_flops > _NOTABLE_FLOPS_SHARE * summary.model_flops:
            remark += f", less {format_flops(skipped_flops)} that attention skips"
        peaks = program.record.hardware.peak_flops_per_s.get("tensor", {})
        dtypes = program.matmul_dtypes
        if len(dtypes) == 1 and dtypes[0] in peaks:
            remark += f"; {_describe_reach(program, f'{format_flops(peaks[dtypes[0]])}/s')}"
        if uncounted_s := uncounted_matmuls_s(program):
            remark = f"too low, since {format_seconds(uncounted_s)} of matmuls have no shapes; {remark}"
    return Figure("MFU", format_share(summary.mfu), remark)


def mbu_figure(program: ProgramTables) -> Figure:
    summary, record = program.summary, program.record
    is_stated = bool(stated_mbu(record))
    remarks = ["AWS's figure, of a whole HBM stack"] if is_stated else []
    if summary.hbm_bytes is not None:
        remarks.append(f"{format_bytes(summary.hbm_bytes)} moved")
        bandwidth = format_bandwidth(record.hardware.bandwidth_bytes_per_s)
        if record.hardware.bandwidth_bytes_per_s and is_stated:
            remarks[-1] += f", which is {format_share(core_mbu(record, summary))} of a core's {bandwidth}"
        elif record.hardware.bandwidth_bytes_per_s:
            remarks.append(_describe_reach(program, bandwidth))
    return Figure("MBU", format_share(summary.mbu), "; ".join(remarks))


def _describe_reach(program: ProgramTables, rate: str) -> str:
    """Give the rate that a utilization is taken of, with the number of cores that share one replica's work."""
    cores = program.record.ranks * program.record.stages
    core = vocabulary_of(program.record).core
    if cores == 1:
        return f"a {core} can reach {rate}"
    whose = "a replica's " if program.record.replicas > 1 else ""
    return f"{whose}{cores:,} {core}s can reach {rate} each"


def describe_memory_kinds(program: ProgramTables) -> str:
    """Say what the fullest core holds most of. Training also holds gradients, optimizer state and saved activations."""
    largest = program.peak.largest_kinds(5 if is_training(program.record) else 2)
    kinds = ", ".join(f"{format_bytes(size_bytes)} {kind}" for kind, size_bytes in largest.items())
    return f"stage {program.peak.stage} is the fullest: {kinds}" if program.stages else kinds


def _memory_figure(program: ProgramTables) -> Figure:
    summary, record = program.summary, program.record
    if record.measured:
        return recorded_wording.memory_figure(record)
    value = f"{format_bytes(summary.peak_memory_bytes)} of {format_bytes(summary.memory_capacity_bytes)}"
    remark = describe_memory_kinds(program)
    if program.exceeds_memory:
        remark = f"DOES NOT FIT; {remark}"
    return Figure("Memory", value, remark)
