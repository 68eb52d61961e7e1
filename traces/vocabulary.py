"""What each kind of core calls its parts. Views, advice and errors take their words from here; stored keys do not."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from neuronscope.traces.kinds import CoreKind

if TYPE_CHECKING:  # The schema imports NumPy, which `--help` does without.
    from neuronscope.traces.schema import ProgramRecord


@dataclass(frozen=True, slots=True, kw_only=True)
class Vocabulary:
    """The words for one kind of core."""

    core: str
    """This is what `--tp`, `--pp` and `--dp` count, as a noun within a sentence."""
    core_title: str
    core_tag: str
    """The title stands before a core's number in a heading, and the tag in a narrow column."""
    memory: str
    """This completes "… traffic"."""
    lanes: dict[str, str]
    """Each lane has this label in a timeline, a legend or a table."""
    short_lanes: dict[str, str] = field(default_factory=dict)
    """These lanes have a shorter label where there is room for only a few letters."""
    parts: dict[str, str]
    """The hardware behind a lane is called this within a sentence."""
    all_engines: str
    any_engine: str
    """The first names all that computes, and the second completes "its … ridge"."""
    slow_elements: str
    """This says why element-wise work is slow, and completes "…, so each pass over a large tensor counts"."""
    padding: str
    """This makes a matmul do more work than its FLOPs."""
    slow_traffic: str = "its kernel's other traffic, or bandwidth below the peak"
    hidden_weights: str = "its weights arrive during its arithmetic, which runs below the peak"
    """These say why a compute-bound operator waits for memory, and why a memory-bound layer does not."""
    busy_without_flops: str = "it is part of a kernel that computes there"
    """This says why an operator with no arithmetic waits for a part that computes."""
    activities: dict[str, str] = field(default_factory=dict)
    """These activities go by another name than the one that is stored."""

    def short_lane(self, lane: str) -> str:
        return self.short_lanes.get(lane, self.lanes[lane])

    def possessive(self, lane: str) -> str:
        """Return the name of a lane's hardware as an owner, as in "the Tensor Cores' peak"."""
        part = self.parts[lane]
        return f"{part}'" if part.endswith("s") else f"{part}'s"

    def activity(self, stored_name: str) -> str:
        return self.activities.get(stored_name, stored_name)


_COMMON_LANES = {"kernels": "Kernels", "link": "Link", "host": "Host"}
# Without a buffer on the chip, every kernel's result goes to memory, and nothing can be said to spill.
_WITHOUT_SPILLS = {"spilling activations": "reading and writing activations"}

NEURON = Vocabulary(
    core="core",
    core_title="NeuronCore",
    core_tag="NC",
    memory="HBM",
    lanes={"tensor": "Tensor", "vector": "Vector", "scalar": "Scalar", "gpsimd": "GpSimd", "dma": "DMA"}
    | _COMMON_LANES,
    parts={
        "tensor": "the Tensor engine",
        "vector": "the Vector engine",
        "scalar": "the Scalar engine",
        "gpsimd": "the GpSimd engine",
        "dma": "DMA",
    },
    slow_traffic="its kernel's other traffic, small transfers or a queue of weights",
    hidden_weights="its weights arrive early or during its arithmetic, which also pays for transposes and stalls",
    busy_without_flops="it copies data on chip",
    all_engines="the engines",
    any_engine="engine's",
    slow_elements="The Vector and Scalar engines are far slower than the Tensor engine",
    padding="padding to whole tiles",
)
GPU = Vocabulary(
    core="GPU",
    core_title="GPU",
    core_tag="GPU",
    memory="memory",
    lanes={"tensor": "Tensor Cores", "vector": "CUDA cores", "dma": "Memory"} | _COMMON_LANES,
    short_lanes={"tensor": "Tensor", "vector": "CUDA"},
    parts={"tensor": "the Tensor Cores", "vector": "the CUDA cores", "dma": "memory"},
    all_engines="the Tensor and CUDA cores",
    any_engine="roof's",
    slow_elements="The CUDA cores are far slower than the Tensor Cores",
    padding="rounding up to whole waves of tiles",
    activities={**_WITHOUT_SPILLS, "communication between cores": "communication between GPUs"},
)
NEUTRAL = Vocabulary(
    core="device",
    core_title="Core",
    core_tag="Core",
    memory="memory",
    lanes={"tensor": "Matmul", "vector": "Element-wise", "dma": "Memory"} | _COMMON_LANES,
    short_lanes={"vector": "Other"},
    parts={"tensor": "the matmul unit", "vector": "the element-wise unit", "dma": "memory"},
    all_engines="the arithmetic units",
    any_engine="roof's",
    slow_elements="It has a lower peak than matmuls have",
    padding="padding to whole tiles",
    activities={**_WITHOUT_SPILLS, "communication between cores": "communication between devices"},
)
"""These words suit a device file, a measurement of a GPU or a CPU, and two kinds of core side by side."""

_BY_KIND: dict[CoreKind | None, Vocabulary] = {"neuron": NEURON, "gpu": GPU, "roofline": NEUTRAL, None: NEUTRAL}


def vocabulary_of_kind(kind: CoreKind | None) -> Vocabulary:
    return _BY_KIND[kind]


def shared_vocabulary(kinds: Iterable[CoreKind | None]) -> Vocabulary:
    """Return the words of these kinds of core if they are all the same, and otherwise the neutral ones."""
    distinct = set(kinds)
    return _BY_KIND[distinct.pop()] if len(distinct) == 1 else NEUTRAL


def vocabulary_of(record: "ProgramRecord") -> Vocabulary:
    """Return the words for the hardware that a program ran on, with the name of its links where that is known."""
    if record.measured and record.measured.tool == "aws":
        return NEURON
    words = vocabulary_of_kind(record.hardware.core_kind)
    if record.is_from_pytorch:  # That profiler records explicit copies, and not the traffic of kernels.
        words = replace(words, lanes=words.lanes | {"dma": "Copies"})
    if record.hardware.link:
        return replace(words, lanes=words.lanes | {"link": record.hardware.link})
    return words
