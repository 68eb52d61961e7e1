"""How many cycles a NeuronCore's instructions take.

Instruction costs are from AWS's NKI documentation (the architecture guides, and the ISA reference of release 2.26).
Tiles are counted in closed form, so the size of a tensor costs the emulator nothing.
"""

from typing import NamedTuple

from neuronscope.runtime.compiler.fuse import MAX_ROW_ELEMENTS
from neuronscope.runtime.hardware.device import ARRAY_SIZE
from neuronscope.runtime.ir.storage import Format
from neuronscope.runtime.ops.work import ElementPass, Matmul, PassKind, ceil_div

MIN_INSTRUCTION_CYCLES = 64
PSUM_BANK_ELEMENTS = 512
"""One matmul instruction takes at most this many elements of the moving operand."""
DEPENDENT_INSTRUCTION_CYCLES = 100
"""An instruction that must wait for the one before it takes this many more cycles."""

# AWS's custom-operator tutorial (neuron-customops/tutorials/customop-mlp-perf-opt.rst) runs ReLU on 196,608 elements
# at 220.7 calls a second on one processor, and at 269.9 on eight. The difference is 7/8 of one processor's time.
CUSTOM_STEP_CYCLES = (1 / 220.7 - 1 / 269.9) * 8 / 7 / 196_608 * 1.4e9
"""A C++ operator takes this many GpSimd cycles for each FLOP or result."""


class PassCost(NamedTuple):
    """The engine that runs a kind of element pass, and its cycles for each element of a lane."""

    engine: str
    cycles_each: int


PASS_COSTS: dict[PassKind, PassCost] = {
    "function": PassCost("scalar", 1),
    "bias": PassCost("scalar", 1),
    "scale": PassCost("vector", 1),
    "add": PassCost("vector", 2),
    "combine": PassCost("vector", 2),
    "reduce": PassCost("vector", 1),
    "scan": PassCost("vector", 2),
    "copy": PassCost("vector", 1),
    "fill": PassCost("vector", 1),
    "index": PassCost("gpsimd", 1),
}


class TensorCost(NamedTuple):
    """The Tensor engine's cycles at the BF16 rate, and the number of matmul instructions that they are spread over."""

    cycles: int
    instructions: int


def matmul_cost(matmul: Matmul) -> TensorCost:
    """Count the cycles and instructions of a matmul.

    One operand stays in the array, 128 x 128 at a time, while the other streams past, whichever way is cheaper.
    A convolution is one matmul for each tap, with its channels as the inner axis, so few channels fill few rows.
    Small groups share the array as blocks along its diagonal.
    """
    groups_that_fit = ARRAY_SIZE // max(matmul.inner, matmul.columns, 1)
    groups_together = max(1, min(matmul.groups, groups_that_fit))
    inner = matmul.inner * groups_together
    columns = matmul.columns * groups_together
    repeats = matmul.count * matmul.taps * ceil_div(matmul.groups, groups_together) * ceil_div(inner, ARRAY_SIZE)
    return min(
        _layout_cost(repeats, stationary=columns, moving=matmul.rows),
        _layout_cost(repeats, stationary=matmul.rows, moving=columns),
        key=lambda cost: cost.cycles + cost.instructions * MIN_INSTRUCTION_CYCLES,
    )


def _layout_cost(repeats: int, stationary: int, moving: int) -> TensorCost:
    """Count the cost of streaming an axis of length `moving` past each tile of an axis of length `stationary`."""
    tiles = repeats * ceil_div(stationary, ARRAY_SIZE)
    full_instructions, rest = divmod(moving, PSUM_BANK_ELEMENTS)
    cycles_per_tile = full_instructions * PSUM_BANK_ELEMENTS
    if rest:
        cycles_per_tile += max(rest, MIN_INSTRUCTION_CYCLES)
    return TensorCost(tiles * cycles_per_tile, tiles * ceil_div(moving, PSUM_BANK_ELEMENTS))


def transpose_cost(elements: int) -> TensorCost:
    """Count the cycles of a transpose on the Tensor engine. No stall is charged for its instructions."""
    return TensorCost(max(ceil_div(elements, ARRAY_SIZE), MIN_INSTRUCTION_CYCLES), instructions=0)


def pass_cycles(element_pass: ElementPass, cycles_each: float) -> float:
    """Count the cycles of an element pass. A row stays in one lane, so fewer than 128 rows leave lanes idle."""
    elements = ceil_div(element_pass.elements, element_pass.rounds)
    if element_pass.row:
        elements_per_lane = min(element_pass.row, MAX_ROW_ELEMENTS)
        rows = ceil_div(elements, elements_per_lane)
        instructions = ceil_div(rows, ARRAY_SIZE)
    else:
        elements_per_lane = ceil_div(elements, ARRAY_SIZE)
        instructions = 1
    cycles = instructions * max(elements_per_lane * cycles_each, MIN_INSTRUCTION_CYCLES)
    if element_pass.can_split_rows:
        # A few long rows are better spread over all the lanes, at the price of one more instruction across them.
        spread_cycles = max(ceil_div(elements, ARRAY_SIZE) * cycles_each, MIN_INSTRUCTION_CYCLES)
        cycles = min(cycles, spread_cycles + MIN_INSTRUCTION_CYCLES + DEPENDENT_INSTRUCTION_CYCLES)
    return element_pass.rounds * (cycles + DEPENDENT_INSTRUCTION_CYCLES)


def dequantizing_passes(storage: Format, rows: int) -> float:
    """Count the passes over a quantized operand that it takes to cast and scale it, for a matmul of `rows` rows."""
    if not storage.scale_bits:
        return 0
    if storage.group is None:
        # A channel's scale is applied as the results leave PSUM, so only the cast takes a pass.
        return 1
    if storage.group < ARRAY_SIZE:
        # A group's scale takes a second pass over the weights.
        return 2
    # A group that fills the array's inner axis can be scaled in each tile's sums instead, if those are fewer.
    return 1 + min(1, rows / storage.group)
