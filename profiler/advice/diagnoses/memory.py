"""Diagnoses of time lost to HBM traffic: weights, the KV cache, and activations that spill."""

from collections.abc import Iterator
from math import ceil
from typing import Any

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject, layer_name
from neuronscope.profiler.analysis.activities import Activity
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.runtime.ops import names_where
from neuronscope.traces.units import format_bytes, format_number, format_share

_HEAVY_SPILL_SHARE = 0.3
"""AWS's performance guide calls spills worth fixing from 30% of the traffic."""
_NOTABLE_MBU = 0.3


def weight_streaming(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest smaller weights or a larger batch, where reading the weights sets the pace."""
    ops = subject.tables.ops
    core = subject.words.core
    streamed = format_bytes(ops["weight_bytes"].sum() / subject.options.pp)
    under_ridge = ops.query("model_flops > 0 and weight_bytes > 0 and bound == 'memory'")
    if subject.share(Activity.WEIGHTS) >= NOTABLE_SHARE:
        evidence = f"{subject.describe_cost(Activity.WEIGHTS)} Each {core} reads {streamed} of them in a call."
        if subject.options.quantize == "none" and not subject.shipped_formats and not subject.is_training:
            yield Diagnosis(
                "Quantize the weights, to stream fewer bytes",
                evidence,
                activity=Activity.WEIGHTS,
                change={"quantize": "int8"},
                costs_accuracy=True,
            )
        yield _larger_batch(subject, Activity.WEIGHTS, evidence)
    elif subject.share(Activity.MATMUL, under_ridge) >= NOTABLE_SHARE:
        evidence = (
            f"{subject.describe_cost(Activity.MATMUL)} {subject.describe_part(Activity.MATMUL, under_ridge)} is in "
            f"layers under their ridge, and each {core} streams {streamed} of weights in a call."
        )
        yield _larger_batch(subject, Activity.MATMUL, evidence)


def _larger_batch(subject: Subject, activity: Activity, evidence: str) -> Diagnosis:
    """Suggest the batch at which the slowest memory-bound layer reaches its ridge, or else four times this one."""
    layer = _slowest_memory_bound_layer(subject.tables)
    ridge_batch, condition = (None, "") if layer is None else _crossing(layer, subject.batch)
    batch = subject.fitting_batch(ridge_batch or 4 * subject.batch)
    if ridge_batch is not None:
        evidence += (
            f" {layer_name(layer)} has {format_number(layer.intensity)} FLOP/byte, and crosses the ridge of "
            f"{format_number(layer.ridge)} at batch {ridge_batch}{condition}."
        )
        if batch < ridge_batch:
            evidence += " Memory runs out before that."
    return Diagnosis(
        "Use a larger batch, to share each weight that is streamed",
        evidence,
        activity=activity,
        change=subject.with_batch(batch) if batch > subject.batch else None,
    )


def _slowest_memory_bound_layer(tables: ProgramTables) -> Any:
    """Return the layer's row in the table of groups, or None if there is no such layer."""
    layers = tables.groups.query("model_flops > 0 and weight_bytes > 0 and bound == 'memory' and engine == 'tensor'")
    is_dense = ~layers["op"].isin(names_where(lambda entry: entry.routes_to_experts))
    return next(layers[is_dense].head(1).itertuples(), None)


def _crossing(layer: Any, batch: int) -> tuple[int | None, str]:
    """Return the batch at which a layer crosses its ridge, and the words for any condition on that.

    The safe batch lets all its activations pass through HBM. For a narrow layer, that is far more than it needs.
    """
    safe_batch = _batch_at_ridge(layer, batch, layer.min_bytes)
    least_batch = _batch_at_ridge(layer, batch, min(layer.min_bytes, layer.hbm_bytes))
    if least_batch is None or (safe_batch is not None and safe_batch <= 2 * least_batch):
        return safe_batch, ""
    return least_batch, ", if its activations stay on chip as they do now"


def _batch_at_ridge(layer: Any, batch: int, traffic_bytes: float) -> int | None:
    """Return the batch at which a layer with this traffic reaches its ridge, or None if it never does.

    The layer's FLOPs and activations grow with the batch, and its weights do not. So a batch k times as large is at
    the ridge when k * flops = ridge * (weight_bytes + k * activation_bytes).
    """
    activation_bytes = max(traffic_bytes - layer.weight_bytes, 0)
    surplus_flops = layer.tensor_flops - layer.ridge * activation_bytes
    if surplus_flops > 0:
        ridge_batch: int = ceil(batch * layer.ridge * layer.weight_bytes / surplus_flops)
        return max(ridge_batch, batch + 1)
    return None


def cache_streaming(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest a narrower KV cache, where decoding waits for it."""
    share = subject.share(Activity.CACHE)
    has_chosen_format = subject.options.kv_dtype or subject.shipped_cache_format
    if subject.workload.phase == "decode" and share >= NOTABLE_SHARE and not has_chosen_format:
        yield Diagnosis(
            "Store the cache in FP8, to stream fewer bytes",
            f"{subject.describe_cost(Activity.CACHE)} Each {subject.words.core} holds "
            f"{format_bytes(subject.tables.peak.bytes_by_kind.get('cache'))} of it.",
            activity=Activity.CACHE,
            change={"kv_dtype": "fp8"},
            costs_accuracy=True,
        )


def spills(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest narrower activations or a smaller batch, where activations do not fit in SBUF."""
    tables = subject.tables
    if tables.record.hardware.sbuf_bytes is None:
        return
    spill_bytes = tables.ops["spill_bytes"].sum()
    traffic_share = spill_bytes / max(tables.ops["hbm_bytes"].sum(), 1)
    is_slow = subject.share(Activity.SPILLS) >= NOTABLE_SHARE
    is_heavy = traffic_share > _HEAVY_SPILL_SHARE and (tables.summary.mbu or 0) > _NOTABLE_MBU
    if not (is_slow or is_heavy):
        return

    evidence = f"{subject.describe_cost(Activity.SPILLS)} {_describe_spills(tables, spill_bytes, traffic_share)}"
    has_fp32_result = tables.ops["shapes"].str.contains("→ fp32", na=False)
    fp32_spill_bytes = tables.ops.loc[has_fp32_result, "spill_bytes"].sum()
    if subject.options.auto_cast != "all" and fp32_spill_bytes > spill_bytes / 2:
        yield Diagnosis(
            "Keep activations in 16 bits, so that fewer spill",
            evidence,
            activity=Activity.SPILLS,
            change={"auto_cast": "all"},
            costs_accuracy=True,
            reported_without_gain=True,
        )
    else:
        microbatches = subject.options.microbatches
        half_batch = subject.batch // 2 // microbatches * microbatches
        yield Diagnosis(
            "Large activations spill; smaller inputs would stay on chip",
            evidence,
            activity=Activity.SPILLS,
            change=subject.with_batch(half_batch) if half_batch else None,
            reported_without_gain=True,
            must_raise_throughput=True,
        )


def _describe_spills(tables: ProgramTables, spill_bytes: int, traffic_share: float) -> str:
    evidence = (
        f"Those that do not fit in the {format_bytes(tables.record.hardware.sbuf_bytes)} of SBUF go to HBM: "
        f"{format_bytes(spill_bytes)}, or {format_share(traffic_share)} of all traffic."
    )
    spilled = tables.buffers.query("space == 'hbm' and kind in ('activations', 'saved activations')")
    largest_owner = None if spilled.empty else spilled.sort_values("size_bytes")["owner"].iloc[-1]
    if largest_owner:
        evidence += f" The largest comes from {largest_owner}."
    return evidence
