"""How long each step of a kernel keeps an engine busy at that engine's published rate.

Instruction costs are from AWS's NKI documentation (the architecture guides, and the ISA reference of release 2.26).
Tiles are counted in closed form, so the size of a tensor costs the emulator nothing.
"""

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.compiler.fuse import MAX_ROW_ELEMENTS, Kernel, Operator
from neuronscope.runtime.costs.work import MOVES, Product, Routine, Step, Sweep, SweepKind, ceil_div, is_multiplication
from neuronscope.runtime.dtypes import SIZE_BYTES
from neuronscope.runtime.graph import Graph
from neuronscope.runtime.hardware.device import ARRAY_SIZE, Device
from neuronscope.runtime.storage import FORMATS, Format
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
_SWEEPS: dict[SweepKind, tuple[str, int]] = {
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


class Phase(Struct, frozen=True, gc=False):
    """One engine's part in one operator of a kernel."""

    position: int
    engine: str
    ideal_ns: float
    dtype: str
    flops: int = 0
    padded_flops: int = 0
    """What the systolic array does for it, padding included."""
    ns_per_stall_cycle: float = 0.0
    """What one cycle of stall in each of its matmul instructions adds."""
    overlap: float | None = None
    """Its overlap with the phase before, where that is none or whole rather than the calibrated share."""


def _moving_cycles(length: int) -> int:
    whole, rest = divmod(length, PSUM_BANK_ELEMENTS)
    return whole * PSUM_BANK_ELEMENTS + (max(rest, MIN_INSTRUCTION_CYCLES) if rest else 0)


def product_tiles(product: Product) -> tuple[int, int]:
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


def sweep_cycles(sweep: Sweep, cycles_each: float) -> float:
    """A row stays in one lane, so fewer than 128 rows leave lanes idle."""
    elements = ceil_div(sweep.elements, sweep.rounds)
    if sweep.row:
        row = min(sweep.row, MAX_ROW_ELEMENTS)
        instructions, length = ceil_div(ceil_div(elements, row), ARRAY_SIZE), row
    else:
        instructions, length = 1, ceil_div(elements, ARRAY_SIZE)
    each_round = instructions * max(length * cycles_each, MIN_INSTRUCTION_CYCLES) + DEPENDENT_INSTRUCTION_CYCLES
    return sweep.rounds * each_round


def computed_share(causal: tuple[int, int] | None) -> float:
    """The share of score tiles that a causal mask does not hide entirely."""
    if causal is None or 0 in causal:
        return 1.0
    query_tiles, key_tiles = (ceil_div(length, ARRAY_SIZE) for length in causal)
    diagonal = min(query_tiles, key_tiles)
    return (diagonal * (diagonal + 1) / 2 + (query_tiles - diagonal) * key_tiles) / (query_tiles * key_tiles)


def kernel_phases(kernel: Kernel, graph: Graph, device: Device) -> tuple[Phase, ...]:
    steps = [(position, step) for position, operator in enumerate(kernel) for step in operator.work.steps]
    if not device.is_neuron:
        return tuple(
            _roofline_phase(position, step, kernel[position], device) for position, step in steps if step.flops
        )
    phases: list[Phase] = []
    dequantizing = _dequantizing_phases(kernel[0], graph, device)
    lane_share = _lane_share(kernel[0])
    for index, (position, step) in enumerate(steps):
        operator = kernel[position]
        share = computed_share(operator.work.causal)
        following = steps[index + 1][1] if index + 1 < len(steps) else None
        if isinstance(step, Routine):
            phases.append(_routine_phase(position, step, device))
        elif isinstance(step, Product):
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
            if not isinstance(following, Sweep) or following.kind in MOVES:
                results = step.count * step.groups * step.rows * step.columns
                phases.append(_sweep_phase(position, Sweep("bias", results, "fp32", 0), share, device, lane_share))
        elif step.kind == "transpose":
            phases += _transposing_phases(position, step.elements, step.dtype, share, device)
        elif not _is_free(step, following, is_first=index == 0):
            phases.append(_sweep_phase(position, step, share, device, lane_share))
    return tuple(phases)


def _speed_up(dtype: str, device: Device) -> float:
    return device.peak_flops_per_s("tensor", dtype) / device.matmul_flops_per_s["bf16"]


def _deepened(product: Product, device: Device) -> Product:
    """FP8 and MX are faster because a tile takes more of the inner axis, so a short one gains nothing."""
    depth = ARRAY_SIZE * round(_speed_up(product.dtype, device))
    return replace(product, inner=ceil_div(product.inner, depth) * depth) if depth > ARRAY_SIZE else product


def _lane_share(anchor: Operator) -> float:
    """A convolution's result has a channel in each lane, so what follows it leaves lanes idle if channels are few."""
    if "convolution" not in anchor.node.op or anchor.node.gradient:
        return 1.0
    channels = anchor.node.output.shape[1]
    return channels / (ceil_div(channels, ARRAY_SIZE) * ARRAY_SIZE)


def _is_free(sweep: Sweep, following: Step | None, *, is_first: bool) -> bool:
    """A fused copy or cast only changes where and how a result is written; a function takes its bias with it."""
    if sweep.kind == "bias":
        return isinstance(following, Sweep) and following.kind == "function"
    return sweep.kind == "copy" and not is_first


def _roofline_phase(position: int, step: Step, operator: Operator, device: Device) -> Phase:
    engine = "tensor" if is_multiplication(step) else "vector"
    flops = round(step.flops * computed_share(operator.work.causal))
    ideal_ns = flops / device.peak_flops_per_s(engine, step.dtype) * NS_PER_S
    return Phase(position, engine, ideal_ns, step.dtype, flops, flops if engine == "tensor" else 0)


def _routine_phase(position: int, routine: Routine, device: Device) -> Phase:
    engine = routine.engine if routine.engine in ("tensor", *device.elements_per_s) else "vector"
    if routine.processors:
        steps_per_s = device.elements_per_s[engine] / ARRAY_SIZE * routine.processors / CUSTOM_STEP_CYCLES
        ideal_s = max(routine.flops, routine.results) / steps_per_s
    else:
        ideal_s = routine.flops / device.peak_flops_per_s(engine, routine.dtype)
    padded_flops = routine.flops if engine == "tensor" else 0
    return Phase(position, engine, ideal_s * NS_PER_S, routine.dtype, routine.flops, padded_flops)


def _dequantizing_phases(anchor: Operator, graph: Graph, device: Device) -> list[Phase]:
    """Vector and Scalar share the casting of each quantized operand, unless the array takes both sides as they are."""
    if anchor.node.multiplies_as:
        return []
    rows = next((step.rows for step in anchor.work.steps if isinstance(step, Product)), 0)
    elements = sum(
        access.size_bytes / buffer.element_bytes * _dequantizing_passes(FORMATS[buffer.stored_as], rows)
        for access in anchor.reads
        if (buffer := graph.buffers[access.view.buffer]).stored_as
    )
    engines = "scalar", "vector"
    rate = sum(device.elements_per_s[engine] * device.cast_speed_8_bit.get(engine, 1) for engine in engines)
    return [Phase(0, engine, elements / rate * NS_PER_S, "int8", overlap=1) for engine in engines if elements]


def _dequantizing_passes(storage: Format, rows: int) -> float:
    """A channel's scale is applied as results leave PSUM. A group's takes a second pass over the weights, or, where
    the group fills the array's inner axis, over each tile's sums if those are fewer.
    """
    if not storage.scale_bits:
        return 0
    if storage.group is None:
        return 1
    return 1 + (min(1, rows / storage.group) if storage.group >= ARRAY_SIZE else 1)


def _transposing_phases(position: int, elements: int, dtype: str, share: float, device: Device) -> list[Phase]:
    cycles = max(ceil_div(elements, ARRAY_SIZE), MIN_INSTRUCTION_CYCLES)
    dtype = "bf16" if _speed_up(dtype, device) > 1 else dtype  # The fast modes do not transpose.
    copy_out = _sweep_phase(position, Sweep("copy", elements, "fp32"), share, device)
    return [_tensor_phase(position, (cycles, 0), 0, dtype, share, device), copy_out]


def _tensor_phase(position: int, tiles: tuple[int, int], flops: int, dtype: str, share: float, device: Device) -> Phase:
    cycles, instructions = tiles
    cycle_ns = 2 * ARRAY_SIZE**2 / device.matmul_flops_per_s["bf16"] * NS_PER_S
    padded_flops = round(2 * ARRAY_SIZE**2 * cycles * share)
    ideal_ns = padded_flops / device.peak_flops_per_s("tensor", dtype) * NS_PER_S
    return Phase(
        position,
        "tensor",
        ideal_ns,
        dtype,
        round(flops * share),
        padded_flops if flops else 0,
        instructions * share * cycle_ns,
    )


def _sweep_phase(position: int, sweep: Sweep, share: float, device: Device, lane_share: float = 1.0) -> Phase:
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
    return Phase(position, engine, ideal_ns, sweep.dtype, flops, overlap=0 if sweep.rounds > 1 else None)
