"""What an operator must do on any device, from shapes alone. The emulator turns it into time."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct


class Matmul(Struct, frozen=True, gc=False):
    """A batch of `count` multiplications of a [rows, inner] matrix by an [inner, columns] one."""

    rows: int
    inner: int
    columns: int
    dtype: str
    count: int = 1
    taps: int = 1
    """A convolution adds up one such matmul for each position in its window."""
    groups: int = 1
    """A grouped convolution has this many independent matmuls over the same rows."""
    is_repeated: bool = False
    """The matmul computes again what was not stored, and so is no part of the model's FLOPs."""

    @property
    def flops(self) -> int:
        # Peak ratings count a multiply-add as two.
        return 2 * self.count * self.groups * self.taps * self.rows * self.inner * self.columns


PassKind = Literal[
    "function",  # exp, gelu, sqrt and so on, of one tensor
    "bias",  # a constant added to a matmul's result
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
    """Runs of this length must be handled together, as the rows of a softmax are."""
    can_split_rows: bool = False
    """A row may be handled in parts, whose sums are joined afterwards, as those of a norm may."""
    rounds: int = 1
    """The pass has this many parts that must follow one another, as a recurrent layer's time steps do."""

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
    """Whether a step runs on the Tensor engine."""
    return isinstance(step, Matmul) or (isinstance(step, Routine) and step.engine == "tensor")


class Pairing(Struct, frozen=True, gc=False):
    """Every part of the `left` arguments meets every part of the `right`, in each of `count` independent problems.

    Where neither side fits on chip, one of them is loaded more than once.
    """

    left: tuple[str, ...]
    right: tuple[str, ...]
    count: int = 1
    results: int | None = None
    """One problem's result has this many elements. It is given where the result can be built block by block."""


Role = Literal["anchor", "light", "alone", "collective", "host"]
"""In fusion, an anchor starts a kernel, light operators may join one, and the rest never share theirs."""


class Causal(NamedTuple):
    """The numbers of queries and keys under a causal mask."""

    queries: int
    keys: int
    window: int | None = None
    """A query sees at most this many keys."""
    cached_keys: int = 0
    """This many of the keys come before that of the first query."""


class Work(Struct, frozen=True):
    """The steps that one node takes, and how they use its arguments."""

    steps: tuple[Step, ...] = ()
    role: Role = "light"
    reads: Mapping[str, int] = {}
    """This gives the distinct elements read from each argument that is not read whole."""
    written: int | None = None
    """This gives the distinct elements written, where that is not the whole result."""
    gathered: Mapping[str, int] = {}
    """This gives the elements in each contiguous run of an argument reached through indices. The result is named ''."""
    routed: Mapping[str, int] = {}
    """This gives the elements of an argument, or of the result, that are also moved to or from experts' blocks."""
    repeats: Mapping[str, float] = {}
    """For an argument that is broadcast across separate matmuls, this gives how many of them use each part of it."""
    revisits: Mapping[str, int] = {}
    """For an argument that is needed again at each time step, this gives the number of steps."""
    pairing: Pairing | None = None
    causal: Causal | None = None
    """Under a causal mask, fully masked tiles need not be computed."""
    reduced: int = 1
    """This many elements must all be seen before any result is ready."""
    size_bytes: int | None = None
    """The size covers all that the operator reads and writes. It is given only where the user declared it."""
    in_hbm: bool = False
    """The operator's operands and results cannot stay on chip."""
    modelled: bool = True
    folded_flops: int = 0
    """This much of the operator's arithmetic is done by another operator's instruction, and takes no step."""

    @property
    def model_flops(self) -> int:
        """The model's FLOPs are those of the matmuls, apart from any that repeat earlier work."""
        return sum(
            step.flops for step in self.steps if is_multiplication(step) and not getattr(step, "is_repeated", False)
        )

    @property
    def flops(self) -> int:
        return self.folded_flops + sum(step.flops for step in self.steps)


UNMODELLED = Work(role="alone", modelled=False)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def split(total: int, weights: Sequence[int]) -> list[int]:
    """Divide `total` into whole parts that are in proportion to `weights` and add up to it exactly."""
    if not any(weights):
        weights = [1] * len(weights)
    total_weight = sum(weights)
    parts = []
    weight_so_far = 0
    given_so_far = 0
    for weight in weights:
        weight_so_far += weight
        part = total * weight_so_far // total_weight - given_so_far
        parts.append(part)
        given_so_far += part
    return parts


def even_matmuls(rows: int, count: int, inner: int, columns: int, dtype: str) -> list[Matmul]:
    """Share `rows` as evenly as possible among `count` matmuls, of which some may have one row more than the rest."""
    rows_each, fuller = divmod(rows, count)
    matmuls = [Matmul(rows_each + 1, inner, columns, dtype, fuller)] if fuller else []
    matmuls.append(Matmul(rows_each, inner, columns, dtype, count - fuller))
    return matmuls


ATTENTION_TILE = 128
"""Flash attention skips masked scores in square tiles of this side."""


def computed_share(causal: Causal | None) -> float:
    """Return the share of score tiles that a causal mask does not hide entirely."""
    if causal is None or 0 in (causal.queries, causal.keys, causal.window):
        return 1.0
    query_tiles, key_tiles = (ceil_div(length, ATTENTION_TILE) for length in (causal.queries, causal.keys))
    tiles = 0
    for first_query in range(causal.cached_keys, causal.cached_keys + causal.queries, ATTENTION_TILE):
        # The first query of a tile looks furthest back, and its last one furthest ahead.
        first_key = 0 if causal.window is None else max(first_query - causal.window + 1, 0)
        end_tile = min(ceil_div(first_query + ATTENTION_TILE, ATTENTION_TILE), key_tiles)
        tiles += max(end_tile - first_key // ATTENTION_TILE, 0)
    return tiles / (query_tiles * key_tiles)
