"""Diagnoses of matmuls that would run faster in a narrower dtype."""

from collections.abc import Iterator

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject
from neuronscope.profiler.analysis.activities import Activity
from neuronscope.runtime.ir.storage import ACTIVATION_FORMATS, FORMATS


def fp32_matmuls(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest casting FP32 matmuls to 16 bits, where the device is faster in those."""
    peaks = subject.tables.record.hardware.peak_flops_per_s["tensor"]
    rows = subject.tables.ops.query("model_flops > 0 and dtype == 'fp32'")
    shares = {
        activity: subject.share(activity, rows) for activity in (Activity.MATMUL, Activity.WEIGHTS, Activity.ATTENTION)
    }
    faster_dtypes = [dtype for dtype in ("bf16", "fp16") if peaks.get(dtype, 0) > peaks.get("fp32", 0)]
    if sum(shares.values()) >= NOTABLE_SHARE and faster_dtypes:
        dtype = faster_dtypes[0]
        activity = max(shares, key=shares.__getitem__)
        yield Diagnosis(
            f"Run the FP32 matmuls in {dtype.upper()}",
            f"{subject.describe_cost(activity)} {subject.describe_part(activity, rows)} is in FP32. In {dtype.upper()} "
            f"the matmuls' peak is {peaks[dtype] / peaks['fp32']:.3g} times as high, and their weights are "
            "half the size.",
            activity=activity,
            change={"auto_cast": "matmult", "auto_cast_type": dtype},
            costs_accuracy=True,
        )


def tf32_matmuls(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest TF32, with which a GPU multiplies FP32 values on its Tensor Cores."""
    peaks = subject.device.matmul_flops_per_s
    rows = subject.tables.ops.query("model_flops > 0 and engine_dtype == 'fp32' and dtype == 'fp32'")
    is_faster = subject.is_on_gpu and peaks.get("tf32", 0) > peaks["fp32"]
    if is_faster and subject.share(Activity.MATMUL, rows) >= NOTABLE_SHARE:
        yield Diagnosis(
            "Allow TF32 in the FP32 matmuls",
            f"{subject.describe_cost(Activity.MATMUL)} {subject.describe_part(Activity.MATMUL, rows)} is in FP32. With "
            f"TF32 the peak is {peaks['tf32'] / peaks['fp32']:.3g} times as high, and all tensors stay in FP32. In "
            'PyTorch, call torch.set_float32_matmul_precision("high").',
            activity=Activity.MATMUL,
            change={"auto_cast": "matmult", "auto_cast_type": "tf32"},
            costs_accuracy=True,
        )


def missing_bf16(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest FP16, where a device that has it runs BF16 matmuls at its FP32 rate."""
    device = subject.device
    if device.matmul_dtype("bf16") != "fp32" or device.matmul_dtype("fp16") != "fp16":
        return
    rows = subject.tables.ops.query("model_flops > 0 and engine_dtype == 'bf16'")
    if subject.share(Activity.MATMUL, rows) < NOTABLE_SHARE:
        return
    peaks = device.matmul_flops_per_s
    is_cast = subject.options.auto_cast != "none" and subject.options.auto_cast_type == "bf16"
    remedy = "" if is_cast else " Load the model with --dtype fp16, and look for overflow with `neuron-profile debug`."
    yield Diagnosis(
        "Use FP16 in place of BF16",
        f"{subject.describe_cost(Activity.MATMUL)} {subject.describe_part(Activity.MATMUL, rows)} is in BF16, which "
        f"the {device.chip} lacks. Its FP16 peak is {peaks['fp16'] / peaks['fp32']:.3g} times as high.{remedy}",
        activity=Activity.MATMUL,
        change={"auto_cast_type": "fp16"} if is_cast else None,
        costs_accuracy=True,
    )


def bf16_matmuls(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest quantizing both sides of the 16-bit matmuls that the Tensor engine limits."""
    peaks = subject.tables.record.hardware.peak_flops_per_s["tensor"]
    quantized_dtypes = [dtype for dtype in ACTIVATION_FORMATS if dtype in peaks]
    if subject.shipped_formats:  # The weights stay as they ship, so only their own types are on offer.
        own_dtypes = {FORMATS[name].multiplies_as for name in subject.shipped_formats}
        quantized_dtypes = [dtype for dtype in quantized_dtypes if dtype in own_dtypes]
    if subject.is_training or not quantized_dtypes:
        return
    fastest = max(quantized_dtypes, key=lambda dtype: peaks[dtype])
    weights = {} if subject.shipped_formats else {"quantize": ACTIVATION_FORMATS[fastest]}
    dtype = "fp16" if subject.tables.matmul_dtypes[:1] == ["fp16"] else "bf16"
    rows = subject.tables.ops.query(f"limiter == 'tensor' and weight_bytes > 0 and dtype == '{dtype}'")
    if subject.share(Activity.MATMUL, rows) >= 2 * NOTABLE_SHARE and peaks[fastest] > peaks[dtype]:
        yield Diagnosis(
            f"Multiply in {ACTIVATION_FORMATS[fastest].upper()}",
            f"{subject.describe_cost(Activity.MATMUL)} {subject.describe_part(Activity.MATMUL, rows)} is in "
            f"{dtype.upper()} layers with weights. With both sides quantized, their peak is "
            f"{peaks[fastest] / peaks[dtype]:.3g} times as high.",
            activity=Activity.MATMUL,
            change={**weights, "quantize_activations": True},
            costs_accuracy=True,
        )
