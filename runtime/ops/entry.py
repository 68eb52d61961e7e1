"""The entry that describes one operator to every pass, to the emulator and to the reader of measured traces."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec import Struct

from neuronscope.runtime.ir.graph import Argument, Node
from neuronscope.runtime.ir.mesh import CollectiveKind, MeshAxis
from neuronscope.runtime.ops.axes import AxesRule
from neuronscope.runtime.ops.signature import Signature
from neuronscope.runtime.ops.work import Work

Rule = Callable[[Node], Work]

Family = Literal[
    "matmul",
    "convolution",
    "attention",
    "recurrent",
    "elementwise",
    "softmax",
    "normalization",
    "reduction",  # Scans, sorts and searches belong here too.
    "pooling",  # Resampling belongs here too.
    "movement",
    "creation",
    "allocation",  # The result's values are undefined.
    "rounding",  # The compiler inserts these to cast and to quantize.
    "norm folding",  # The compiler inserts these to fold a batch norm into the layer before it.
    "collective",
    "optimizer",
    "guard",  # Only the executor runs these, to check that a call takes the captured path.
    "unknown",
]

Saves = Literal[
    "operands",  # The gradient needs every operand.
    "result",  # The gradient needs only the result, as that of ReLU does.
    "indices",  # The operator is linear, so the gradient needs only its masks and indices.
    "other factor",  # The gradient of each of the two `factors` needs the other one.
    "operands if several",  # The operator is linear when it has one tensor operand, as a division by a number is.
]


class WeightAxes(NamedTuple):
    """The axes of a matmul's right factor, counted from the end."""

    inner: int
    columns: int


class Quantization(NamedTuple):
    """The names of a layer's two multiplied arguments, and the axes of each that share one scale."""

    weight: str
    weight_axes: tuple[int, ...]
    activation: str
    activation_axes: tuple[int, ...]


class StepsAndSamples(NamedTuple):
    """The sequence length and the batch size that a sequence layer sees."""

    steps: int
    samples: int


class Operator(Struct, frozen=True, kw_only=True):
    """The facts about one operator. The defaults describe an operator of which nothing is known."""

    name: str = ""
    """`declare` fills in the full name, such as `aten.add`."""
    family: Family = "unknown"
    work: Rule | None = None
    """The rule counts a node's work. Without one the operator is reported as unmodelled, and pays for its bytes."""
    signature: Signature | None = None
    """The signature rebuilds a node from a measured trace. Without one a measured call is timed but not counted."""

    # Capture
    is_kept_whole: bool = False
    """It is a composite whose pieces would hide what it is, or would differ from one CPU to the next."""
    steps_and_samples: Callable[[Node], StepsAndSamples | None] | None = None
    """For a sequence layer, the function tells the time axis of its input from the batch axis."""

    # Matmuls
    factors: tuple[str, ...] = ()
    """These are the names of the left and the right argument of a multiplication."""
    addend: str = "bias"
    """This argument, if a matmul is given it, is added to the result."""
    weight_axes: WeightAxes = WeightAxes(inner=-2, columns=-1)
    takes_weight: bool = False
    """The matmul is a linear layer when its right factor is a weight, and can then be split among ranks."""
    multiplies_batches: bool = False
    """The matmul pairs up two batches of matrices, as the two matmuls of hand-written attention do."""
    routes_to_experts: bool = False
    """The right factor holds one matrix for each expert, and each row of the left factor meets one of them."""
    modifies_scores: bool = False
    """The attention applies formulas of the model's own to its scores, so no pass may take it for plain attention."""

    # Sharding
    axes: AxesRule | None = None
    """The rule says which slices of the arguments give a slice of the result. Without one every rank computes all."""
    restates_shape: Callable[[Node], dict[str, Argument]] | None = None
    """For a node that has been sliced, the function corrects the arguments that depend on its shape."""
    concatenates: bool = False
    """The result is its `tensors`, one after the other along `dim`."""
    stacks: bool = False
    """The result is its `tensors`, side by side along a new axis `dim`."""
    reduces_by: Literal["sum", "mean", "max", "norm", "logsumexp"] | None = None
    """Ranks can each reduce their own slice of `self` along `dim`, and combine the results in this way."""
    is_linear_in_self: bool = False
    """Ranks can apply the operator to their partial sums of `self`, and add those up afterwards."""
    is_embedding: bool = False
    """It looks up `indices` in a whole `weight` table, whose rows can be split among ranks."""
    is_clone: bool = False
    """The result is a copy of `self`, with the same type."""
    grouped_heads_flag: str | None = None
    """Attention needs this argument set before it accepts fewer key and value heads than query heads."""
    needs_rank: bool = False
    """The result depends on which rank computes it."""
    takes_slice: bool = False
    """It copies a rank's slice of `self`. A slice of a weight is trained as the whole weight would be."""
    collective: CollectiveKind | None = None
    """This is how a collective moves its data over the links."""
    mesh_axis: MeshAxis | None = None
    """A collective joins the cores along this axis of the mesh."""

    # Casting, quantizing and folding
    multiplied: tuple[str, ...] = ()
    """These arguments pass through the Tensor engine, so `--auto-cast matmult` rounds them."""
    quantization: Callable[[Node], Quantization | None] | None = None
    """For a layer whose weight can be quantized, the function says how both sides are scaled."""
    is_idempotent: bool = False
    """Applying it to its own result changes nothing, so a model that does that to a weight need do it only once."""
    overwrites_self: bool = False
    """It copies another tensor over `self`."""
    writes_cache: bool = False
    """Models use the operator to add new keys and values to a cache."""
    absorbs_norm: Callable[[Node], bool] | None = None
    """The function says whether the first axis of `weight` gives the channels that a batch norm would scale."""
    is_foldable_norm: bool = False
    """It is a batch norm that, in inference, can be folded into the layer before it."""

    # Training
    saves: Saves = "operands"
    """This is what the backward operator needs from the forward pass, as in PyTorch."""
    also_saves: tuple[str, ...] = ()
    """The backward operator needs these arguments as well, although the operator is linear."""
    passes_gradient_on: bool = False
    """An operand of the result's shape and type has the result's gradient, so no backward operator is needed."""
    has_elementwise_gradient: bool = False
    optimizer_states: int | None = None
    """An optimizer keeps this many tensors for each weight."""
    is_update: bool = False
    """It runs once in a step, however many gradients are accumulated."""
    is_only_timed: bool = False
    """The executor skips it. Every replica has the same example, so their exchanges would change no value."""
    keeps_values: bool = False
    """The result is `self`, copied or cast."""
    gives_log_probabilities: bool = False
    picks_targets: bool = False
    """It is the loss that takes each row's `target` from a matrix of log-probabilities."""
    gathers_tokens: bool = False
    """It joins the ranks' runs of tokens. Its gradient scatters them again, and the reverse holds too."""

    # Debugging and advice
    sums_operands: bool = False
    """It adds or joins its operands, so the error of each one counts in proportion to that operand's size."""
    gives_probabilities: bool = False
    """It is a softmax without a logarithm, such as the one between the two matmuls of attention."""

    @property
    def is_own(self) -> bool:
        """Whether this project defines the operator, rather than PyTorch or the user."""
        return self.name.startswith("neuronscope.")
