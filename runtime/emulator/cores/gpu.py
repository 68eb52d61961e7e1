"""A GPU under a good serving stack: fused kernels, flash attention, and launches replayed as a CUDA graph."""

from math import ceil

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel
from neuronscope.runtime.emulator.cores.base import Core
from neuronscope.runtime.emulator.timing import EngineStep, KernelWork, Timing
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops import forward_operator_of
from neuronscope.runtime.ops.work import Matmul, Step, ceil_div, computed_share, is_multiplication
from neuronscope.traces.notes import Note
from neuronscope.traces.units import NS_PER_S, NS_PER_US

# Libraries choose among many tilings. These describe a typical one.
TILE_ROWS = 128
TILE_COLUMNS = 64
LEAST_TILE_SIDE = 16
"""A Tensor Core instruction takes at least this much of each axis."""
SPLIT_DEPTH = 512
"""A matmul with too few tiles to fill the chip is also split along its inner axis, into parts of at least this.

A forward convolution is not split.
"""
ATTENTION_SETUP_KEYS = 384
"""Loading a tile of queries and storing its result takes about as long as multiplying it by this many more keys."""
ATTENTION_KERNELS = 3
"""Attention takes about this many launches: one prepares it, one computes it, and one joins its parts."""
_FLATTERS_TRAINING = (
    "the time is probably too low, since a GPU's kernels train here at their rates of inference. Trainium's are slowed "
    "to match measured steps, which favours the GPU in a comparison. Check its MFU against a measured one."
)


class GpuCore(Core):
    """A whole GPU, with Tensor Cores for matmuls (`tensor`) and CUDA cores for the rest (`vector`)."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        # The first kernel takes as long to start and to drain as any other.
        self.start_ns = round(device.constants.kernel_gap_us * NS_PER_US)

    def engine_steps(self, kernel: Kernel, graph: Graph) -> tuple[EngineStep, ...]:
        steps = []
        for position, operator in enumerate(kernel):
            is_attention = forward_operator_of(operator.node).family == "attention"
            for step in operator.work.steps:
                # The measured rate of flash attention has its softmax in it.
                if step.flops and (is_multiplication(step) or not is_attention):
                    steps.append(self._engine_step(position, operator, step, is_attention=is_attention))
        return tuple(steps)

    def step_ns(self, step: EngineStep) -> int:
        constants = self.device.constants
        if step.engine != "tensor":
            return ceil(step.ideal_ns)
        efficiency = constants.attention_efficiency if step.is_attention else constants.matmul_efficiency
        return ceil(step.ideal_ns / efficiency)

    def stall_ns(self, work: KernelWork, timing: Timing) -> int:
        """Each wave of tiles loads before it multiplies and stores after, so the two overlap only in part."""
        constants = self.device.constants
        stall_ns = (1 - constants.memory_overlap) * min(timing.compute_ns, timing.load_ns + timing.store_ns)
        if any(step.is_attention for step in work.steps):
            stall_ns += (ATTENTION_KERNELS - 1) * constants.kernel_gap_us * NS_PER_US
        return int(stall_ns)

    def notes(self, graph: Graph, matmul_dtypes: set[str]) -> tuple[Note, ...]:
        device = self.device
        peaks = device.matmul_flops_per_s
        notes = [_serving_note(graph)]
        if graph.workload.phase == "train":
            notes.append(Note.warning(_FLATTERS_TRAINING))
        if "fp32" in matmul_dtypes:
            text = "FP32 matmuls are listed under Tensor Cores, but run at the FP32 peak of the CUDA cores."
            if peaks.get("tf32", 0) > peaks["fp32"]:
                text += " For TF32, add --auto-cast matmult --auto-cast-type tf32."
            notes.append(Note(text))
        for dtype in sorted(matmul_dtypes - set(peaks)):
            stand_in = device.matmul_dtype(dtype)
            text = f"the {device.chip} has no {dtype} matmuls, so they are timed as {stand_in}."
            if stand_in == "fp32" and dtype in ("bf16", "tf32"):
                text += " Its Tensor Cores take fp16, which --dtype or --auto-cast-type can choose."
            notes.append(Note.warning(text))
        return tuple(notes)

    def _engine_step(self, position: int, operator: CountedNode, step: Step, *, is_attention: bool) -> EngineStep:
        flops = round(step.flops * computed_share(operator.work.causal))
        if not is_multiplication(step):
            ideal_ns = flops / self.device.peak_flops_per_s("vector", step.dtype) * NS_PER_S
            return EngineStep(position, "vector", ideal_ns, step.dtype, flops)
        padded_flops = flops
        if is_attention:  # Flash attention splits its keys to fill the chip, so it has no idle waves.
            node = operator.node.gradient.forward if operator.node.gradient else operator.node
            padded_flops += step.flops * ATTENTION_SETUP_KEYS // max(node["key"].shape[-2], 1)
        elif isinstance(step, Matmul):
            can_split = forward_operator_of(operator.node).family != "convolution" or bool(operator.node.gradient)
            padded_flops = max(self._flops_of_whole_waves(step, can_split=can_split), flops)
        ideal_ns = padded_flops / self.device.peak_flops_per_s("tensor", step.dtype) * NS_PER_S
        return EngineStep(position, "tensor", ideal_ns, step.dtype, flops, padded_flops, is_attention=is_attention)

    def _flops_of_whole_waves(self, matmul: Matmul, *, can_split: bool) -> int:
        """Count the FLOPs that the whole chip could have done while it works on a matmul.

        Each multiprocessor takes one tile of the result at a time, so a last or only wave of tiles leaves some idle.
        """
        if matmul.groups > 1 and matmul.columns < LEAST_TILE_SIDE:
            # A depthwise convolution fills no tile. It runs on the CUDA cores, at their lower peak.
            slowdown = self.device.peak_flops_per_s("tensor", matmul.dtype) / self.device.elements_per_s["vector"]
            return round(matmul.flops * slowdown)
        rows = min(_rounded_up(matmul.rows), TILE_ROWS)
        columns = min(_rounded_up(matmul.columns), TILE_COLUMNS)
        inner = _rounded_up(matmul.inner * matmul.taps)
        tiles = matmul.count * matmul.groups * ceil_div(matmul.rows, rows) * ceil_div(matmul.columns, columns)

        multiprocessors = self.device.multiprocessors
        splits = max(1, min(multiprocessors // tiles, inner // SPLIT_DEPTH)) if can_split else 1
        waves = ceil_div(tiles * splits, multiprocessors)
        return waves * multiprocessors * 2 * rows * columns * ceil_div(inner, splits)


def _serving_note(graph: Graph) -> Note:
    """Say what the GPU is taken to run, and how that treats the kinds of attention in this graph."""
    entries = [(node.module, forward_operator_of(node)) for node in graph.nodes]
    stack = "training" if graph.workload.phase == "train" else "serving"
    sentences = [f"The GPU runs a good {stack} stack: fused kernels, and launches replayed as a CUDA graph."]
    if any(entry.family == "attention" for _, entry in entries):
        if graph.workload.phase == "decode":
            sentences.append("Fused attention reads the cache once, split over the whole chip as in flash-decoding.")
        else:
            sentences.append("Fused attention is timed as flash attention.")
    with_softmax = {module for module, entry in entries if entry.gives_probabilities}
    if any(entry.multiplies_batches and module in with_softmax for module, entry in entries):
        sentences.append("Attention that is written as matmuls and a softmax is timed so, and stores its scores.")
    sentences.append("Eager PyTorch is slower, above all on small batches.")
    return Note(" ".join(sentences))


def _rounded_up(length: int) -> int:
    return ceil_div(length, LEAST_TILE_SIDE) * LEAST_TILE_SIDE
