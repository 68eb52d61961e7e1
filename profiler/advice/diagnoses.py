"""One function for each kind of problem. Each gives its evidence, and the changes that might help."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any

import pandas as pd

from neuronscope.profiler.advice.subject import Diagnosis, Subject
from neuronscope.runtime.compiler.training.update import UPDATE_OPS
from neuronscope.runtime.ir.storage import ACTIVATION_FORMATS
from neuronscope.traces.schema import HOST_ACTIVITIES
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM
from neuronscope.traces.units import format_bytes, format_number, format_seconds, format_share, plural

NOTABLE_SHARE = 0.1
"""Of the latency. A smaller problem is not worth a reader's attention."""


def _name(row: Any) -> str:
    return str(row.module or row.op)


def fp32_matmuls(subject: Subject) -> Iterator[Diagnosis]:
    peaks = subject.tables.record.hardware.peak_flops_per_s["tensor"]
    share = subject.share(subject.tables.ops.query("model_flops > 0 and dtype == 'fp32'"))
    dtype = next((name for name in ("bf16", "fp16") if peaks.get(name, 0) > peaks.get("fp32", 0)), None)
    if share >= NOTABLE_SHARE and dtype:
        yield Diagnosis(
            f"Run the FP32 matmuls in {dtype.upper()}",
            f"FP32 matmuls take {format_share(share)} of the time. In {dtype.upper()} their peak is "
            f"{peaks[dtype] / peaks['fp32']:.3g} times as high, and their weights are half the size.",
            {"auto_cast": "matmult", "auto_cast_type": dtype},
            costs_accuracy=True,
        )


def _ridge_batch(subject: Subject) -> tuple[int, Any] | None:
    """The batch at which the slowest memory-bound layer reaches its ridge. Its weights stay; all else grows."""
    layers = subject.tables.groups.query(
        "model_flops > 0 and weight_bytes > 0 and bound == 'memory' and engine == 'tensor'"
    )
    for row in layers.query("op != 'aten._grouped_mm'").head(1).itertuples():
        surplus = row.tensor_flops - row.ridge * max(row.min_bytes - row.weight_bytes, 0)
        if surplus > 0:
            return max(ceil(subject.batch * row.ridge * row.weight_bytes / surplus), subject.batch + 1), row
    return None


def weight_streaming(subject: Subject) -> Iterator[Diagnosis]:
    share, ops = subject.waiting_for("weight_bytes"), subject.tables.ops
    under_ridge = subject.share(ops.query("model_flops > 0 and weight_bytes > 0 and bound == 'memory'"))
    if max(share, under_ridge) < NOTABLE_SHARE:
        return
    evidence = f"Each core streams {format_bytes(ops['weight_bytes'].sum() / subject.options.pp)} of weights in a call"
    if share >= NOTABLE_SHARE:
        evidence += f", and waits for them for {format_share(share)} of the time."
    else:
        evidence += f", and layers under their ridge take {format_share(under_ridge)} of the time."
    if share >= NOTABLE_SHARE and subject.options.quantize == "none" and not subject.is_training:
        yield Diagnosis(
            "Quantize the weights, to stream fewer bytes", evidence, {"quantize": "int8"}, costs_accuracy=True
        )
    wanted, crossing = 4 * subject.batch, ""
    if found := _ridge_batch(subject):
        wanted, row = found
        crossing = (
            f" {_name(row)} has {format_number(row.intensity)} FLOP/byte, and crosses the ridge of "
            f"{format_number(row.ridge)} at batch {wanted}."
        )
    batch = subject.fitting_batch(wanted)
    crossing += " Memory runs out before that." * bool(found and batch < wanted)
    yield Diagnosis(
        "Use a larger batch, to share each weight that is streamed",
        evidence + crossing,
        {"batch": batch} if batch > subject.batch else None,
    )


def cache_streaming(subject: Subject) -> Iterator[Diagnosis]:
    tables = subject.tables
    share = subject.share(tables.ops.query("limiter == 'dma' and model_flops > 0 and weight_bytes == 0"))
    if subject.workload.phase == "decode" and share >= NOTABLE_SHARE and not subject.options.kv_dtype:
        yield Diagnosis(
            "Store the cache in FP8, to stream fewer bytes",
            f"Attention waits for {format_bytes(tables.peak.bytes_by_kind.get('cache'))} of cache on each core, for "
            f"{format_share(share)} of the time.",
            {"kv_dtype": "fp8"},
            costs_accuracy=True,
        )


def narrow_matmuls(subject: Subject) -> Iterator[Diagnosis]:
    peaks = subject.tables.record.hardware.peak_flops_per_s["tensor"]
    share = subject.share(subject.tables.ops.query("limiter == 'tensor' and weight_bytes > 0 and dtype == 'bf16'"))
    fastest = max((dtype for dtype in ACTIVATION_FORMATS if dtype in peaks), key=peaks.__getitem__, default=None)
    if share >= 2 * NOTABLE_SHARE and fastest and not subject.is_training and peaks[fastest] > peaks["bf16"]:
        yield Diagnosis(
            f"Multiply in {ACTIVATION_FORMATS[fastest].upper()}",
            f"BF16 matmuls with weights take {format_share(share)} of the time. With both sides quantized, their peak "
            f"is {peaks[fastest] / peaks['bf16']:.3g} times as high.",
            {"quantize": ACTIVATION_FORMATS[fastest], "quantize_activations": True},
            costs_accuracy=True,
        )


def idle_cores(subject: Subject) -> Iterator[Diagnosis]:
    options, hardware = subject.options, subject.tables.record.hardware
    cores = hardware.cores or options.cores
    replicas = cores // (options.tp * options.pp)
    evidence = (
        f"This uses {options.cores} of the {hardware.cores} cores of {hardware.instance}, and pays for the idle ones "
        "too."
    )
    if replicas > options.dp:
        yield Diagnosis("Run replicas on the idle cores", evidence, {"dp": replicas})
    layers = subject.share(subject.tables.ops.query("model_flops > 0 and weight_bytes > 0"))
    collectives = subject.share(subject.tables.ops.query("limiter == 'link'"))
    if 2 * options.cores <= cores and layers > 0.5 and collectives < NOTABLE_SHARE:
        yield Diagnosis("Split each layer over the idle cores", evidence, {"tp": 2 * options.tp})


def spills(subject: Subject) -> Iterator[Diagnosis]:
    share, tables, options = subject.waiting_for("spill_bytes"), subject.tables, subject.options
    traffic_share = tables.ops["spill_bytes"].sum() / max(tables.ops["hbm_bytes"].sum(), 1)
    # AWS's performance guide calls spills worth fixing from 30% of the traffic.
    is_heavy = traffic_share > 0.3 and (tables.summary.mbu or 0) > 0.3
    if not (share >= NOTABLE_SHARE or is_heavy) or tables.record.hardware.sbuf_bytes is None:
        return
    spilled = tables.buffers.query("space == 'hbm' and kind in ('activations', 'saved activations')")
    owner = spilled.sort_values("size_bytes")["owner"].iloc[-1] if len(spilled) else ""
    evidence = (
        f"Activations that do not fit in the {format_bytes(tables.record.hardware.sbuf_bytes)} of SBUF spill to HBM: "
        f"{format_bytes(tables.ops['spill_bytes'].sum())}, or {format_share(traffic_share)} of all traffic."
        + f" The largest comes from {owner}."
        * bool(owner)
    )
    is_wide = tables.ops["shapes"].str.contains("→ fp32", na=False)
    if (
        options.auto_cast != "all"
        and tables.ops.loc[is_wide, "spill_bytes"].sum() > tables.ops["spill_bytes"].sum() / 2
    ):
        yield Diagnosis(
            "Keep activations in 16 bits, so that fewer spill",
            evidence,
            {"auto_cast": "all"},
            costs_accuracy=True,
            stands_alone=True,
        )
    else:
        half = subject.batch // 2 // options.microbatches * options.microbatches
        yield Diagnosis(
            "Large activations spill; smaller inputs would stay on chip",
            evidence,
            {"batch": half} if half else None,
            stands_alone=True,
            must_raise_throughput=True,
        )


def materialized_attention(subject: Subject) -> Iterator[Diagnosis]:
    ops = subject.tables.ops
    softmaxes = ops[ops["op"].isin(("neuronscope.attention_weights", "aten._softmax", "aten._safe_softmax"))]
    products = ops[
        ops["module"].isin(softmaxes["module"]) & ops["op"].isin(("aten.matmul", "aten.bmm", "aten.baddbmm"))
    ]
    rows = ops[ops["kernel"].isin([*products["kernel"], *softmaxes["kernel"]])]
    is_asked = subject.options.attention == "materialized"
    if products.empty or (share := subject.share(rows)) < NOTABLE_SHARE * (not is_asked):
        return
    evidence = (
        f"Materialized attention stores every score, moves {format_bytes(rows['hbm_bytes'].sum())}, and takes "
        f"{format_share(share)} of the time."
    )
    if (softmaxes["op"] == "neuronscope.attention_weights").any():
        yield Diagnosis("Use flash attention", evidence, {"attention": "flash"})
    else:
        remedy = f" Call scaled_dot_product_attention at {softmaxes['source'].iloc[0]} instead."
        yield Diagnosis("Write attention as one fused operator", evidence + remedy)


def tile_padding(subject: Subject) -> Iterator[Diagnosis]:
    busy = subject.tables.groups.query("limiter == 'tensor' and padded_flops > 0")
    waste = 1 - busy["tensor_flops"] / busy["padded_flops"]
    wasted_s = busy["total_s"] * waste
    if wasted_s.sum() < NOTABLE_SHARE * subject.tables.whole_s:
        return
    worst = busy.loc[wasted_s.idxmax()]
    what = "channels" if "convolution" in worst["op"] else "lengths"
    yield Diagnosis(
        "Choose sizes that fill the 128 × 128 tiles",
        f"Tile padding wastes {format_share(wasted_s.sum() / subject.tables.whole_s)} of the time. "
        f"{_name(worst)} "
        f"({worst['shapes']}) fills {format_share(1 - waste[wasted_s.idxmax()])} of its tiles; {what} that are "
        "multiples of 128 fill them all.",
    )


def collectives(subject: Subject) -> Iterator[Diagnosis]:
    options = subject.options
    rows = subject.tables.ops.query("limiter == 'link' and op in ('neuronscope.all_reduce', 'neuronscope.all_gather')")
    if (share := subject.share(rows)) < NOTABLE_SHARE:
        return
    tp = 2 ** ((options.tp - 1).bit_length() - 1)
    yield Diagnosis(
        "Split each layer over fewer cores, to spend less on collectives",
        f"{plural(len(rows), 'collective')} among {options.tp} cores, of {format_seconds(rows['time_s'].mean())} on "
        f"average, take {format_share(share)} of the time.",
        {"tp": tp, "dp": options.tp * options.dp // tp},
        stands_alone=True,
    )


def weight_updates(subject: Subject) -> Iterator[Diagnosis]:
    ops, count = subject.tables.ops, subject.options.grad_accum
    if (share := subject.share(ops[ops["op"].isin(UPDATE_OPS)])) >= NOTABLE_SHARE:
        yield Diagnosis(
            "Accumulate gradients, to update the weights less often",
            f"The optimizer{' and averaging the gradients take' if subject.options.dp > 1 else ' takes'} "
            f"{format_share(share)} of a step, whatever the batch. Accumulating makes the effective batch larger.",
            {"grad_accum": min(4 * count, MAX_GRAD_ACCUM)},
        )


def pipeline_stages(subject: Subject) -> Iterator[Diagnosis]:
    options, intervals = subject.options, subject.tables.intervals.query("microbatch == 0").groupby("stage")
    if options.pp == 1:
        return
    stage_ns = intervals["end_ns"].max() - intervals["start_ns"].min()
    if stage_ns.mean() < (1 - 2 * NOTABLE_SHARE) * stage_ns.max():
        yield Diagnosis(
            "Split the layers instead, since the pipeline's stages are unbalanced",
            f"Stage {stage_ns.idxmax()} takes {format_seconds(stage_ns.max() / 1e9)} and stage {stage_ns.idxmin()} "
            f"{format_seconds(stage_ns.min() / 1e9)}, because a kernel cannot be divided between stages. The slowest "
            "sets the throughput.",
            {"pp": 1, "tp": options.tp * options.pp},
            stands_alone=True,
        )
    idle = 1 - stage_ns.mean() * options.microbatches / subject.tables.record.device_ns
    counts = [
        count
        for count in range(options.microbatches + 1, min(subject.batch, 2 * options.pp) + 1)
        if subject.batch % count == 0
    ]
    if idle > 2 * NOTABLE_SHARE and counts:
        yield Diagnosis(
            "Fill the pipeline's bubbles with microbatches",
            f"With {plural(options.microbatches, 'microbatch')}, each stage idles for {format_share(idle)} of a call.",
            {"microbatches": counts[-1]},
        )


def host_overhead(subject: Subject) -> Iterator[Diagnosis]:
    record = subject.tables.record
    fixed_ns = record.launch_ns + int(subject.tables.ops.query("limiter == 'overhead'")["time_ns"].sum())
    if fixed_ns > 2.5 * NOTABLE_SHARE * record.latency_ns:
        work_ns = max(record.latency_ns - fixed_ns, 1)
        batch = subject.fitting_batch(subject.batch * 2 ** min(ceil(4 * fixed_ns / work_ns).bit_length(), 8))
        yield Diagnosis(
            "Use a larger batch, to share the launch overhead",
            f"Launch and synchronisation take {format_seconds(fixed_ns / 1e9)}, or "
            f"{format_share(fixed_ns / record.latency_ns)} of the time, however small the input.",
            {"batch": batch} if batch > subject.batch else None,
        )
    for direction, copy_ns in ("inputs", record.input_copy_ns), ("outputs", record.output_copy_ns):
        if copy_ns > 2 * NOTABLE_SHARE * record.latency_ns:
            remedy = (
                "Pass them in a narrower type."
                if direction == "inputs"
                else "Have the model return only what you use, such as the top logits."
            )
            yield Diagnosis(
                f"Copy smaller {direction}",
                f"Copying the {direction} between host and device takes {format_seconds(copy_ns / 1e9)}, or "
                f"{format_share(copy_ns / record.latency_ns)} of the time. {remedy}",
            )


def host_fallback(subject: Subject) -> Iterator[Diagnosis]:
    rows, spans = subject.tables.ops.query("limiter == 'host'"), subject.tables.intervals.query("lane == 'host'")
    if rows.empty:
        return
    times_s = (spans["end_ns"] - spans["start_ns"]).groupby(spans["activity"]).sum() / 1e9
    down_s, compute_s, up_s, launch_s = (times_s.get(activity, 0) for activity in HOST_ACTIVITIES)
    worst = rows.loc[rows["time_s"].idxmax()]
    yield Diagnosis(
        "Replace the operators that fall back to the host",
        f"{plural(len(rows), 'operator')} on the host cost{'s' * (len(rows) == 1)} "
        f"{format_seconds(rows['time_s'].sum())}, or "
        f"{format_share(subject.share(rows))} of the time: {format_seconds(compute_s)} computing, "
        f"{format_seconds(down_s + up_s)} copying, and {format_seconds(launch_s)} for "
        f"{plural(int((spans['activity'] == 'launch').sum()), 'further launch')}. The slowest is {worst['op']} "
        f"({worst['host_reason']}) at {worst['source'] if pd.notna(worst['source']) else _name(worst)}. "
        f"`neuron-profile debug` lists them all.",
    )


def switched_off(subject: Subject) -> Iterator[Diagnosis]:
    if not subject.options.fusion:
        yield Diagnosis(
            "Fuse operators", "With --no-fusion, each operator is a kernel and stores its result.", {"fusion": True}
        )
    if not subject.options.overlap:
        yield Diagnosis(
            "Overlap DMA with compute", "With --no-overlap, the engines wait for every transfer.", {"overlap": True}
        )


DIAGNOSES: tuple[Callable[[Subject], Iterator[Diagnosis]], ...] = (
    host_fallback,
    fp32_matmuls,
    weight_streaming,
    cache_streaming,
    narrow_matmuls,
    idle_cores,
    spills,
    materialized_attention,
    tile_padding,
    collectives,
    weight_updates,
    pipeline_stages,
    host_overhead,
    switched_off,
)
