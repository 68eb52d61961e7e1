"""How long each step of a kernel keeps an engine busy at that engine's published rate.

Instruction costs are from AWS's NKI documentation (the architecture guides, and the ISA reference of release 2.26).
Tiles are counted in closed form, so the size of a tensor costs the emulator nothing.
"""

from msgspec.structs import replace

from neuronscope.runtime.compiler.fuse import MAX_ROW_ELEMENTS, CountedNode, Kernel
from neuronscope.runtime.emulator.cores.base import Core
from neuronscope.runtime.emulator.timing import EngineStep
from neuronscope.runtime.hardware.device import ARRAY_SIZE, Device
from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.runtime.ir.storage import FORMATS, Format
from neuronscope.runtime.ops.work import (
    MOVES,
    ElementPass,
    Matmul,
    PassKind,
    Routine,
    Step,
    ceil_div,
    computed_share,
)
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.units import NS_PER_S

MIN_INSTRUCTION_CYCLES = 64
PSUM_BANK_ELEMENTS = 512
"""The longest run of the moving operand in one matmul instruction."""
DEPENDENT_INSTRUCTION_CYCLES = 100
"""Added where an instruction must wait for the one before it."""

# AWS's custom-operator tutorial (neuron-customops/tutorials/customop-mlp-perf-opt.rst) runs ReLU on 196,608 elements
# at 220.7 calls a second on one processor, and at 269.9 on eight. The difference is 7/8 of one processor's time.
CUSTOM_STEP_CYCLES = (1 / 220.7 - 1 / 269.9) * 8 / 7 / 196_608 * 1.4e9
"""GpSimd cycles for each FLOP or result of a C++ operator."""

# kind: (engine, cycles for each element of a lane)
_SWEEPS: dict[PassKind, tuple[str, int]] = {
    "function": ("scalar", 1),
    "bias": ("scalar", 1),
    "scale": ("vector", 1),
    "add": ("vector", 2),
    "combine": ("vector", 2),
    "reduce": ("vector", 1),
    "scan": ("vector", 2),
    "copy": ("vector", 1),
    "fill": ("vector", 1),
    "index": ("gpsimd", 1),
}


_UNSUPPORTED_VALUES = {"fp64": "float64 values", "complex64": "complex values", "complex128": "complex values"}


class NeuronCore(Core):
    # Both are from a NeuronCore-v2 profile in AWS's fused Mamba tutorial.
    start_ns = 16_900
    finish_ns = 5_100
    # This is from the Trainium2 architecture guide, and matches AWS's matmul profiles.
    least_transfer_ns = 600

    def engine_steps(self, kernel: Kernel, graph: Graph) -> tuple[EngineStep, ...]:
        return _kernel_steps(kernel, graph, self.device)

    def why_on_host(self, node: Node) -> str | None:
        if node.declared:
            if node.declared.processors and "gpsimd" not in self.device.elements_per_s:
                return "no GpSimd engine"
        elif "dynamic" in node.traits:
            return "data-dependent shape"
        for view in (*node.operands, *node.written):
            # A Python number arrives as a float64 without axes, and is folded into the instruction.
            is_python_number = view.dtype == "fp64" and not view.shape
            if view.dtype in _UNSUPPORTED_VALUES and not is_python_number:
                return _UNSUPPORTED_VALUES[view.dtype]
        return None

    def check_cast_type(self, dtype: str) -> None:
        if dtype not in self.device.matmul_flops_per_s:
            raise InputError(f"{self.device.chip} has no {dtype} arithmetic. Use --auto-cast-type bf16 or fp16.")


def _moving_cycles(length: int) -> int:
    whole, rest = divmod(length, PSUM_BANK_ELEMENTS)
    return whole * PSUM_BANK_ELEMENTS + (max(rest, MIN_INSTRUCTION_CYCLES) if rest else 0)


def product_tiles(product: Matmul) -> tuple[int, int]:
    """Cycles at the BF16 rate, and matmul instructions.

    One side stays in the array, 128 x 128 at a time, while the other streams past, whichever way is cheaper.
    A convolution is one product for each tap, with its channels as the inner axis, so few channels fill few rows.
    Small groups share the array as blocks along its diagonal.
    """
    together = max(1, min(product.groups, ARRAY_SIZE // max(product.inner, product.columns, 1)))
    inner, columns = product.inner * together, product.columns * together
    repeats = product.count * product.taps * ceil_div(product.groups, together) * ceil_div(inner, ARRAY_SIZE)
    layouts = [
        (tiles * _moving_cycles(moving), tiles * ceil_div(moving, PSUM_BANK_ELEMENTS))
        for staying, moving in ((columns, product.rows), (product.rows, columns))
        for tiles in [repeats * ceil_div(staying, ARRAY_SIZE)]
    ]
    return min(layouts, key=lambda layout: layout[0] + layout[1] * MIN_INSTRUCTION_CYCLES)


def sweep_cycles(sweep: ElementPass, cycles_each: float) -> float:
    """A row stays in one lane, so fewer than 128 rows leave lanes idle."""
    elements = ceil_div(sweep.elements, sweep.rounds)
    if sweep.row:
        row = min(sweep.row, MAX_ROW_ELEMENTS)
        instructions, length = ceil_div(ceil_div(elements, row), ARRAY_SIZE), row
    else:
        instructions, length = 1, ceil_div(elements, ARRAY_SIZE)
    each_round = instructions * max(length * cycles_each, MIN_INSTRUCTION_CYCLES) + DEPENDENT_INSTRUCTION_CYCLES
    return sweep.rounds * each_round


def _kernel_steps(kernel: Kernel, graph: Graph, device: Device) -> tuple[EngineStep, ...]:
    steps = [(position, step) for position, operator in enumerate(kernel) for step in operator.work.steps]
    phases: list[EngineStep] = []
    dequantizing = _dequantizing_phases(kernel[0], graph, device)
    lane_share = _lane_share(kernel[0])
    for index, (position, step) in enumerate(steps):
        operator = kernel[position]
        share = computed_share(operator.work.causal)
        following = steps[index + 1][1] if index + 1 < len(steps) else None
        if isinstance(step, Routine):
            phases.append(_routine_phase(position, step, device))
        elif isinstance(step, Matmul):
            # The array wants the inner axis across partitions. Weights and images lie so already; tokens do not.
            if step.rows > 1 and "convolution" not in operator.node.op:
                phases += _transposing_phases(position, step.count * step.rows * step.inner, step.dtype, share, device)
            product = _tensor_phase(
                position, product_tiles(_deepened(step, device)), step.flops, step.dtype, share, device
            )
            # Weights wait for no result, so the next tile is cast while this one is multiplied.
            phases += [*dequantizing, replace(product, overlap=1)] if dequantizing else [product]
            dequantizing = []
            # Results land in PSUM. The next sweep reads them there; otherwise they must be copied out.
            if not isinstance(following, ElementPass) or following.kind in MOVES:
                results = step.count * step.groups * step.rows * step.columns
                phases.append(
                    _sweep_phase(position, ElementPass("bias", results, "fp32", 0), share, device, lane_share)
                )
        elif step.kind == "transpose":
            phases += _transposing_phases(position, step.elements, step.dtype, share, device)
        elif not _is_free(step, following, is_first=index == 0):
            phases.append(_sweep_phase(position, step, share, device, lane_share))
    return tuple(phases)


def _speed_up(dtype: str, device: Device) -> float:
    return device.peak_flops_per_s("tensor", dtype) / device.matmul_flops_per_s["bf16"]


def _deepened(product: Matmul, device: Device) -> Matmul:
    """FP8 and MX are faster because a tile takes more of the inner axis, so a short one gains nothing."""
    depth = ARRAY_SIZE * round(_speed_up(product.dtype, device))
    return replace(product, inner=ceil_div(product.inner, depth) * depth) if depth > ARRAY_SIZE else product


def _lane_share(anchor: CountedNode) -> float:
    """A convolution's result has a channel in each lane, so what follows it leaves lanes idle if channels are few."""
    if "convolution" not in anchor.node.op or anchor.node.gradient:
        return 1.0
    channels = anchor.node.output.shape[1]
    return channels / (ceil_div(channels, ARRAY_SIZE) * ARRAY_SIZE)


def _is_free(sweep: ElementPass, following: Step | None, *, is_first: bool) -> bool:
    """A fused copy or cast only changes where and how a result is written; a function takes its bias with it."""
    if sweep.kind == "bias":
        return isinstance(following, ElementPass) and following.kind == "function"
    return sweep.kind == "copy" and not is_first


def _routine_phase(position: int, routine: Routine, device: Device) -> EngineStep:
    engine = routine.engine if routine.engine in ("tensor", *device.elements_per_s) else "vector"
    if routine.processors:
        steps_per_s = device.elements_per_s[engine] / ARRAY_SIZE * routine.processors / CUSTOM_STEP_CYCLES
        ideal_s = max(routine.flops, routine.results) / steps_per_s
    else:
        ideal_s = routine.flops / device.peak_flops_per_s(engine, routine.dtype)
    padded_flops = routine.flops if engine == "tensor" else 0
    return EngineStep(position, engine, ideal_s * NS_PER_S, routine.dtype, routine.flops, padded_flops)


def _dequantizing_phases(anchor: CountedNode, graph: Graph, device: Device) -> list[EngineStep]:
    """Vector and Scalar share the casting of each quantized operand, unless the array takes both sides as they are."""
    if anchor.node.multiplies_as:
        return []
    rows = next((step.rows for step in anchor.work.steps if isinstance(step, Matmul)), 0)
    elements = sum(
        access.size_bytes / buffer.element_bytes * _dequantizing_passes(FORMATS[buffer.stored_as], rows)
        for access in anchor.reads
        if (buffer := graph.buffers[access.view.buffer]).stored_as
    )
    engines = "scalar", "vector"
    rate = sum(device.elements_per_s[engine] * device.cast_speed_8_bit.get(engine, 1) for engine in engines)
    return [EngineStep(0, engine, elements / rate * NS_PER_S, "int8", overlap=1) for engine in engines if elements]


def _dequantizing_passes(storage: Format, rows: int) -> float:
    """A channel's scale is applied as results leave PSUM. A group's takes a second pass over the weights, or, where
    the group fills the array's inner axis, over each tile's sums if those are fewer.
    """
    if not storage.scale_bits:
        return 0
    if storage.group is None:
        return 1
    return 1 + (min(1, rows / storage.group) if storage.group >= ARRAY_SIZE else 1)


def _transposing_phases(position: int, elements: int, dtype: str, share: float, device: Device) -> list[EngineStep]:
    cycles = max(ceil_div(elements, ARRAY_SIZE), MIN_INSTRUCTION_CYCLES)
    dtype = "bf16" if _speed_up(dtype, device) > 1 else dtype  # The fast modes do not transpose.
    copy_out = _sweep_phase(position, ElementPass("copy", elements, "fp32"), share, device)
    return [_tensor_phase(position, (cycles, 0), 0, dtype, share, device), copy_out]


def _tensor_phase(
    position: int, tiles: tuple[int, int], flops: int, dtype: str, share: float, device: Device
) -> EngineStep:
    cycles, instructions = tiles
    cycle_ns = 2 * ARRAY_SIZE**2 / device.matmul_flops_per_s["bf16"] * NS_PER_S
    padded_flops = round(2 * ARRAY_SIZE**2 * cycles * share)
    ideal_ns = padded_flops / device.peak_flops_per_s("tensor", dtype) * NS_PER_S
    return EngineStep(
        position,
        "tensor",
        ideal_ns,
        dtype,
        round(flops * share),
        padded_flops if flops else 0,
        instructions * share * cycle_ns,
    )


def _sweep_phase(
    position: int, sweep: ElementPass, share: float, device: Device, lane_share: float = 1.0
) -> EngineStep:
    engine, cycles_each = _SWEEPS[sweep.kind]
    engine = engine if engine in device.elements_per_s else "vector"
    speed = 1.0
    if SIZE_BYTES[sweep.dtype] <= 2:
        is_fast_add = sweep.kind == "add" and (sweep.dtype == "bf16" or bool(device.speed_16_bit))
        speed = 2 if is_fast_add else device.speed_16_bit.get(sweep.kind, 1)
    ideal_ns = (
        sweep_cycles(sweep, cycles_each / speed / lane_share)
        * share
        * ARRAY_SIZE
        / device.elements_per_s[engine]
        * NS_PER_S
    )
    # An engine's peak counts one operation for each element, however much its instruction does to it.
    flops = round(min(sweep.flops, sweep.elements) * share)
    return EngineStep(position, engine, ideal_ns, sweep.dtype, flops, overlap=0 if sweep.rounds > 1 else None)
