"""What an operator must do on any device, from shapes alone. The emulator turns it into time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from neuronscope.runtime.ir.graph import Node


class Matmul(Struct, frozen=True, gc=False):
    """`count` matrix products of [rows, inner] by [inner, columns]."""

    rows: int
    inner: int
    columns: int
    dtype: str
    count: int = 1
    taps: int = 1
    """A convolution adds up one such product for each position in its window."""
    groups: int = 1
    """Independent products over the same rows, as in a grouped convolution."""
    is_repeated: bool = False
    """It computes again what was not stored, and so is no part of the model's FLOPs."""

    @property
    def flops(self) -> int:
        # Peak ratings count a multiply-add as two.
        return 2 * self.count * self.groups * self.taps * self.rows * self.inner * self.columns


PassKind = Literal[
    "function",  # exp, gelu, sqrt and so on, of one tensor
    "bias",  # a constant added to a product
    "scale",  # a tensor with a scalar, or with one scalar for each row
    "add",  # two tensors added, subtracted or multiplied
    "combine",  # any other function of several tensors
    "reduce",
    "scan",
    "index",  # integer arithmetic and sorting
    "copy",
    "fill",
    "transpose",
]
MOVES: tuple[PassKind, ...] = ("copy", "fill", "transpose")


class ElementPass(Struct, frozen=True, gc=False):
    """One pass over a tensor."""

    kind: PassKind
    elements: int
    dtype: str
    flops_each: int = 1
    row: int | None = None
    """Length of the runs that must be handled together, as in a softmax."""
    rounds: int = 1
    """Parts that must follow one another, as a recurrent layer's time steps do."""

    @property
    def flops(self) -> int:
        return 0 if self.kind in MOVES else self.elements * self.flops_each


class Routine(Struct, frozen=True, gc=False):
    """An operator of the user's own, of which only the totals are known."""

    engine: str
    flops: int
    results: int
    dtype: str
    processors: int | None = None


Step = Matmul | ElementPass | Routine


def is_multiplication(step: Step) -> bool:
    return isinstance(step, Matmul) or (isinstance(step, Routine) and step.engine == "tensor")


class Pairing(Struct, frozen=True, gc=False):
    """Every part of the `left` arguments meets every part of the `right`, in each of `count` independent problems.

    Where neither side fits on chip, one of them is loaded more than once.
    """

    left: tuple[str, ...]
    right: tuple[str, ...]
    count: int = 1
    results: int | None = None
    """Elements of one problem's result, where it can be built block by block."""


Role = Literal["anchor", "light", "alone", "collective", "host"]
"""For fusion: an anchor starts a kernel, light operators may join one, and the rest never share theirs."""


class Work(Struct, frozen=True):
    steps: tuple[Step, ...] = ()
    role: Role = "light"
    reads: Mapping[str, int] = {}
    """Distinct elements read, for the arguments that are not read whole."""
    written: int | None = None
    """Distinct elements written, where that is not the whole result."""
    gathered: Mapping[str, int] = {}
    """For arguments reached through indices, the elements in each contiguous run. The result's name is empty."""
    repeats: Mapping[str, int] = {}
    """For arguments that are broadcast across separate products, how many of them each part takes part in."""
    revisits: Mapping[str, int] = {}
    """For arguments needed again at each time step, the number of steps."""
    pairing: Pairing | None = None
    causal: tuple[int, int] | None = None
    """Queries and keys under a causal mask, whose fully masked tiles need not be computed."""
    reduced: int = 1
    """Elements that must all be seen before any result is ready."""
    size_bytes: int | None = None
    """All that it reads and writes, where that was declared."""
    in_hbm: bool = False
    """Its operands and results cannot stay on chip."""
    modelled: bool = True

    @property
    def model_flops(self) -> int:
        return sum(
            step.flops for step in self.steps if is_multiplication(step) and not getattr(step, "is_repeated", False)
        )

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.steps)


Rule = Callable[[Node], Work]
RULES: dict[str, Rule] = {}


def cost_rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for operators named with spaces between. A bare name is ATen's, and covers its in-place form."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            op = name if "." in name else f"aten.{name}"
            if op in RULES:
                raise ValueError(f"{op} already has a cost rule")
            RULES[op] = rule
        return rule

    return register


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def split(total: int, weights: Sequence[int]) -> list[int]:
    """Whole parts in proportion to `weights`, which add up to `total` exactly."""
    weights = weights if any(weights) else [1] * len(weights)
    parts, seen, given, whole = [], 0, 0, sum(weights)
    for weight in weights:
        seen += weight
        parts.append(total * seen // whole - given)
        given += parts[-1]
    return parts


ATTENTION_TILE = 128
"""Flash attention skips masked scores in square tiles of this side."""


def computed_share(causal: tuple[int, int] | None) -> float:
    """The share of score tiles that a causal mask does not hide entirely."""
    if causal is None or 0 in causal:
        return 1.0
    query_tiles, key_tiles = (ceil_div(length, ATTENTION_TILE) for length in causal)
    diagonal = min(query_tiles, key_tiles)
    return (diagonal * (diagonal + 1) / 2 + (query_tiles - diagonal) * key_tiles) / (query_tiles * key_tiles)
