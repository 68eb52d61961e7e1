"""The NeuronCore: which engine does each step of a kernel, and for how long at that engine's published rate.

In this module, `position` is the place of an operator in its kernel, and `share` is the part of that operator's work
that a causal mask leaves to be computed.
"""

from math import ceil

from msgspec.structs import replace

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel
from neuronscope.runtime.compiler.memory import ACTIVATION_SHARE
from neuronscope.runtime.emulator.cores.base import Core
from neuronscope.runtime.emulator.cores.neuron_costs import (
    CUSTOM_STEP_CYCLES,
    PASS_COSTS,
    TensorCost,
    dequantizing_passes,
    matmul_cost,
    pass_cycles,
    transpose_cost,
)
from neuronscope.runtime.emulator.timing import EngineStep, KernelWork, Timing
from neuronscope.runtime.hardware.device import ARRAY_FLOPS_PER_CYCLE, ARRAY_SIZE
from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.runtime.ir.storage import FORMATS
from neuronscope.runtime.ops import forward_operator_of, operator_of
from neuronscope.runtime.ops.work import MOVES, ElementPass, Matmul, Routine, Step, ceil_div, computed_share
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.units import NS_PER_S

_DEQUANTIZING_ENGINES = ("scalar", "vector")


class NeuronCore(Core):
    """A core with a systolic array for matmuls (Tensor), and Vector, Scalar and GpSimd engines for the rest."""

    # Both are from a NeuronCore-v2 profile in AWS's fused Mamba tutorial.
    start_ns = 16_900
    finish_ns = 5_100
    # This is from the Trainium2 architecture guide, and matches AWS's matmul profiles.
    least_transfer_ns = 600
    needs_static_shapes = True

    def step_ns(self, step: EngineStep) -> int:
        return ceil(step.ideal_ns + step.ns_per_stall_cycle * self.device.constants.tile_stall_cycles)

    def stall_ns(self, work: KernelWork, timing: Timing) -> int:
        """The array cannot take in a tile of weights while it is still arriving, so the two overlap only in part."""
        tensor_ns = sum(step.ideal_ns for step in work.steps if step.engine == "tensor")
        return int((1 - self.device.constants.weight_overlap) * min(tensor_ns, timing.prefetchable_ns))

    def why_on_host(self, node: Node) -> str | None:
        if node.declared and node.declared.processors and "gpsimd" not in self.device.elements_per_s:
            return "no GpSimd engine"
        return None

    def check_cast_type(self, dtype: str) -> None:
        if dtype not in self.device.matmul_flops_per_s:
            raise InputError(f"{self.device.chip} has no {dtype} arithmetic. Use --auto-cast-type bf16 or fp16.")

    def engine_steps(self, kernel: Kernel, graph: Graph) -> tuple[EngineStep, ...]:
        counted = [(position, step) for position, operator in enumerate(kernel) for step in operator.work.steps]
        pending_casts = self._dequantizing_steps(kernel[0], graph)
        lane_share = _lane_share(kernel[0])
        steps: list[EngineStep] = []
        for index, (position, step) in enumerate(counted):
            operator = kernel[position]
            share = computed_share(operator.work.causal)
            following = counted[index + 1][1] if index + 1 < len(counted) else None
            if isinstance(step, Routine):
                steps.append(self._routine_step(position, step))
            elif isinstance(step, Matmul):
                steps += self._matmul_steps(position, step, share, operator.node, pending_casts)
                pending_casts = []  # Only the kernel's first matmul waits for them.
                if not _reads_from_psum(following):
                    steps.append(self._pass_step(position, _copy_from_psum(step), share, lane_share))
            elif step.kind == "transpose":
                steps += self._transposing_steps(position, step.elements, step.dtype, share)
            elif not _is_free(step, following, is_first=index == 0):
                steps.append(self._pass_step(position, step, share, lane_share))
        return tuple(steps)

    def _matmul_steps(
        self, position: int, matmul: Matmul, share: float, node: Node, casts: list[EngineStep]
    ) -> list[EngineStep]:
        """List the steps that prepare a matmul's operands, and then the multiplication itself."""
        steps = []
        # The array needs the inner axis across its partitions. Weights and images lie so already; tokens do not.
        if matmul.rows > 1 and forward_operator_of(node).family != "convolution":
            left_elements = matmul.count * matmul.rows * matmul.inner
            if not self._is_transposed_by_dma(left_elements * SIZE_BYTES[matmul.dtype], node):
                steps = self._transposing_steps(position, left_elements, matmul.dtype, share)
        cost = matmul_cost(self._padded_to_tile_depth(matmul))
        multiplication = self._tensor_step(position, cost, matmul.flops, matmul.dtype, share)
        if casts:
            # Weights wait for no result, so the next tile is cast while this one is multiplied.
            multiplication = replace(multiplication, overlap=1)
        return [*steps, *casts, multiplication]

    def _is_transposed_by_dma(self, size_bytes: int, node: Node) -> bool:
        """Say whether DMA transposes a matmul's activations as it loads them.

        It can only do so for those that are too large to stay on chip. Attention's scores never leave it.
        """
        device = self.device
        is_loaded = size_bytes > ACTIVATION_SHARE * (device.sbuf_bytes or 0)
        return device.has_transposing_dma and is_loaded and forward_operator_of(node).family != "attention"

    def _transposing_steps(self, position: int, elements: int, dtype: str, share: float) -> list[EngineStep]:
        """List the two steps of a transpose: a run through the array, and a copy of the result out of PSUM."""
        if self._speed_over_bf16(dtype) > 1:
            dtype = "bf16"  # The fast modes do not transpose.
        return [
            self._tensor_step(position, transpose_cost(elements), 0, dtype, share),
            self._pass_step(position, ElementPass("copy", elements, "fp32"), share),
        ]

    def _dequantizing_steps(self, anchor: CountedNode, graph: Graph) -> list[EngineStep]:
        """List the steps in which the Scalar and Vector engines share the casting of quantized operands."""
        if anchor.node.multiplies_as:
            return []  # The array takes both operands as they are stored.
        rows = next((step.rows for step in anchor.work.steps if isinstance(step, Matmul)), 0)
        elements = 0.0
        for access in anchor.reads:
            buffer = graph.buffers[access.view.buffer]
            if buffer.stored_as:
                passes = dequantizing_passes(FORMATS[buffer.stored_as], rows)
                elements += access.size_bytes / buffer.element_bytes * passes
        if not elements:
            return []
        device = self.device
        elements_per_s = sum(
            device.elements_per_s[engine] * device.cast_speed_8_bit.get(engine, 1) for engine in _DEQUANTIZING_ENGINES
        )
        ideal_ns = elements / elements_per_s * NS_PER_S
        return [EngineStep(0, engine, ideal_ns, "int8", overlap=1) for engine in _DEQUANTIZING_ENGINES]

    def _tensor_step(self, position: int, cost: TensorCost, flops: int, dtype: str, share: float) -> EngineStep:
        """Time a run through the systolic array. `flops` is the useful arithmetic, of which a transpose has none."""
        cycle_ns = ARRAY_FLOPS_PER_CYCLE / self.device.matmul_flops_per_s["bf16"] * NS_PER_S
        padded_flops = round(ARRAY_FLOPS_PER_CYCLE * cost.cycles * share)
        return EngineStep(
            position=position,
            engine="tensor",
            ideal_ns=padded_flops / self.device.peak_flops_per_s("tensor", dtype) * NS_PER_S,
            dtype=dtype,
            flops=round(flops * share),
            padded_flops=padded_flops if flops else 0,
            ns_per_stall_cycle=cost.instructions * share * cycle_ns,
        )

    def _pass_step(self, position: int, element_pass: ElementPass, share: float, lane_share: float = 1.0) -> EngineStep:
        """Time an element pass that keeps `lane_share` of its engine's lanes busy."""
        elements_per_s = self.device.elements_per_s
        engine, cycles_each = PASS_COSTS[element_pass.kind]
        if engine not in elements_per_s:
            engine = "vector"
        cycles = pass_cycles(element_pass, cycles_each / self._pass_speed(element_pass) / lane_share)
        return EngineStep(
            position=position,
            engine=engine,
            ideal_ns=cycles * share * ARRAY_SIZE / elements_per_s[engine] * NS_PER_S,
            dtype=element_pass.dtype,
            # An engine's peak counts one operation for each element, however much its instruction does to it.
            flops=round(min(element_pass.flops, element_pass.elements) * share),
            overlap=0 if element_pass.rounds > 1 else None,
        )

    def _routine_step(self, position: int, routine: Routine) -> EngineStep:
        """Time an operator of the user's own, from the totals that were declared for it."""
        device = self.device
        has_engine = routine.engine == "tensor" or routine.engine in device.elements_per_s
        engine = routine.engine if has_engine else "vector"
        if routine.processors:
            clock_hz = device.elements_per_s[engine] / ARRAY_SIZE
            steps_per_s = clock_hz * routine.processors / CUSTOM_STEP_CYCLES
            ideal_s = max(routine.flops, routine.results) / steps_per_s
        else:
            ideal_s = routine.flops / device.peak_flops_per_s(engine, routine.dtype)
        padded_flops = routine.flops if engine == "tensor" else 0
        return EngineStep(position, engine, ideal_s * NS_PER_S, routine.dtype, routine.flops, padded_flops)

    def _pass_speed(self, element_pass: ElementPass) -> float:
        """Return how many times faster a pass runs than it would on FP32 values."""
        if SIZE_BYTES[element_pass.dtype] > 2:
            return 1
        fast_modes = self.device.speed_16_bit
        if element_pass.kind == "add" and (element_pass.dtype == "bf16" or fast_modes):
            return 2
        return fast_modes.get(element_pass.kind, 1)

    def _speed_over_bf16(self, dtype: str) -> float:
        return self.device.peak_flops_per_s("tensor", dtype) / self.device.matmul_flops_per_s["bf16"]

    def _padded_to_tile_depth(self, matmul: Matmul) -> Matmul:
        """Round the inner axis up to whole tiles of the matmul's type.

        FP8 and MX are faster because a tile takes more of the inner axis, so a short axis gains nothing from them.
        """
        depth = ARRAY_SIZE * round(self._speed_over_bf16(matmul.dtype))
        if depth <= ARRAY_SIZE:
            return matmul
        return replace(matmul, inner=ceil_div(matmul.inner, depth) * depth)


def _lane_share(anchor: CountedNode) -> float:
    """Return the share of the lanes that the kernel's element passes keep busy.

    A convolution's result has one channel in each lane, so what follows it leaves lanes idle if channels are few.
    """
    if operator_of(anchor.node).family != "convolution" or anchor.node.gradient:
        return 1.0
    channels = anchor.node.output.shape[1]
    return channels / (ceil_div(channels, ARRAY_SIZE) * ARRAY_SIZE)


def _reads_from_psum(step: Step | None) -> bool:
    """Say whether the step after a matmul reads its results in PSUM, where they land. If not, they are copied out."""
    return isinstance(step, ElementPass) and step.kind not in MOVES


def _copy_from_psum(matmul: Matmul) -> ElementPass:
    """Describe the copy of a matmul's results out of PSUM, which costs the Scalar engine as much as adding a bias."""
    results = matmul.count * matmul.groups * matmul.rows * matmul.columns
    return ElementPass("bias", results, "fp32", flops_each=0)


def _is_free(element_pass: ElementPass, following: Step | None, *, is_first: bool) -> bool:
    """Say whether a pass is folded into the instruction of its neighbour."""
    if element_pass.kind == "bias":
        # The instruction that applies a function adds a bias as well.
        return isinstance(following, ElementPass) and following.kind == "function"
    # A fused copy or cast only changes where and how the previous step writes its result.
    return element_pass.kind == "copy" and not is_first
