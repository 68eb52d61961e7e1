"""Diagnoses of matmuls that would run faster in a narrower dtype."""

from collections.abc import Iterator

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject
from neuronscope.runtime.ir.storage import ACTIVATION_FORMATS
from neuronscope.traces.units import format_share


def fp32_matmuls(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest casting FP32 matmuls to 16 bits, where the device is faster in those."""
    peaks = subject.tables.record.hardware.peak_flops_per_s["tensor"]
    share = subject.time_share(subject.tables.ops.query("model_flops > 0 and dtype == 'fp32'"))
    faster_dtypes = [dtype for dtype in ("bf16", "fp16") if peaks.get(dtype, 0) > peaks.get("fp32", 0)]
    if share >= NOTABLE_SHARE and faster_dtypes:
        dtype = faster_dtypes[0]
        yield Diagnosis(
            f"Run the FP32 matmuls in {dtype.upper()}",
            f"FP32 matmuls take {format_share(share)} of the time. In {dtype.upper()} their peak is "
            f"{peaks[dtype] / peaks['fp32']:.3g} times as high, and their weights are half the size.",
            change={"auto_cast": "matmult", "auto_cast_type": dtype},
            costs_accuracy=True,
        )


def bf16_matmuls(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest quantizing both sides of the BF16 matmuls that the Tensor engine limits."""
    peaks = subject.tables.record.hardware.peak_flops_per_s["tensor"]
    quantized_dtypes = [dtype for dtype in ACTIVATION_FORMATS if dtype in peaks]
    if subject.is_training or not quantized_dtypes:
        return
    fastest = max(quantized_dtypes, key=lambda dtype: peaks[dtype])
    share = subject.time_share(subject.tables.ops.query("limiter == 'tensor' and weight_bytes > 0 and dtype == 'bf16'"))
    if share >= 2 * NOTABLE_SHARE and peaks[fastest] > peaks["bf16"]:
        yield Diagnosis(
            f"Multiply in {ACTIVATION_FORMATS[fastest].upper()}",
            f"BF16 matmuls with weights take {format_share(share)} of the time. With both sides quantized, their peak "
            f"is {peaks[fastest] / peaks['bf16']:.3g} times as high.",
            change={"quantize": ACTIVATION_FORMATS[fastest], "quantize_activations": True},
            costs_accuracy=True,
        )
