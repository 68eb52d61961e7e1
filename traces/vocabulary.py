"""What each kind of core calls its parts. Views, advice and errors take their words from here; stored keys do not."""

from dataclasses import dataclass, field, replace

from neuronscope.traces.schema import CoreKind, ProgramRecord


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
    parts: dict[str, str]
    """The hardware behind a lane is called this within a sentence."""
    all_engines: str
    any_engine: str
    """The first names all that computes, and the second completes "its … ridge"."""
    padding: str
    """This makes a matmul do more work than its FLOPs."""
    activities: dict[str, str] = field(default_factory=dict)
    """These activities go by another name than the one that is stored."""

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
    all_engines="the engines",
    any_engine="engine's",
    padding="padding to whole tiles",
)
GPU = Vocabulary(
    core="GPU",
    core_title="GPU",
    core_tag="GPU",
    memory="memory",
    lanes={"tensor": "Tensor Cores", "vector": "CUDA cores", "dma": "Memory"} | _COMMON_LANES,
    parts={"tensor": "the Tensor Cores", "vector": "the CUDA cores", "dma": "memory"},
    all_engines="the Tensor and CUDA cores",
    any_engine="roof's",
    padding="rounding up to whole waves of tiles",
    activities={**_WITHOUT_SPILLS, "communication between cores": "communication between GPUs"},
)
NEUTRAL = Vocabulary(
    core="core",
    core_title="Core",
    core_tag="Core",
    memory="memory",
    lanes={"tensor": "Matmul", "vector": "Element-wise", "dma": "Memory"} | _COMMON_LANES,
    parts={"tensor": "the matmul unit", "vector": "the element-wise unit", "dma": "memory"},
    all_engines="the arithmetic units",
    any_engine="roof's",
    padding="padding to whole tiles",
    activities=_WITHOUT_SPILLS,
)
"""These words suit a device file, a measurement of a GPU or a CPU, and two kinds of core side by side."""

_BY_KIND: dict[CoreKind | None, Vocabulary] = {"neuron": NEURON, "gpu": GPU, "roofline": NEUTRAL, None: NEUTRAL}


def vocabulary_of_kind(kind: CoreKind | None) -> Vocabulary:
    return _BY_KIND[kind]


def vocabulary_of(record: ProgramRecord) -> Vocabulary:
    """Return the words for the hardware that a program ran on, with the name of its links where that is known."""
    if record.measured and record.measured.tool == "aws":
        return NEURON
    words = vocabulary_of_kind(record.hardware.core_kind)
    if record.hardware.link:
        return replace(words, lanes=words.lanes | {"link": record.hardware.link})
    return words
