"""What the compiler and the emulator know of the hardware."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.traces.errors import InputError
from neuronscope.traces.kinds import CoreKind, PriceKind
from neuronscope.traces.settings.dtypes import SIZE_BYTES

Topology = Literal["chain", "ring", "torus", "switch", "pcie", "network"]

ARRAY_SIZE = 128
"""The systolic array has this many rows and columns, and the other engines this many lanes, wherever AWS says."""
ARRAY_FLOPS_PER_CYCLE = 2 * ARRAY_SIZE**2
"""Each cell of the array multiplies and adds once in a cycle."""

_FAST_PASS_KINDS = {"vector": ("scale", "combine"), "scalar": ("bias",)}
"""An engine's peak for 16-bit values is that of the fastest of these kinds of element pass."""


class Constants(Struct, frozen=True, forbid_unknown_fields=True):
    """The figures that the makers do not publish. The defaults describe an ideal machine."""

    launch_us: float = 0.0
    """The host takes this long to start a call and collect its result."""
    host_copy_gb_per_s: float | None = None
    """Inputs and outputs are copied at this rate. It is None where host and device share memory."""
    dma_efficiency: float = 1.0
    """Compiled programs reach this share of the published DMA rate."""
    engine_overlap: float = 1.0
    """Of two consecutive steps on different engines, this share of the shorter hides behind the longer."""
    weight_overlap: float = 1.0
    """Of loading a kernel's weights and multiplying by them, this share of the shorter hides behind the longer."""
    tile_stall_cycles: float = 0.0
    """Each matmul instruction loses this many cycles to loading its stationary tile and to synchronisation."""
    matmul_efficiency: float = 1.0
    attention_efficiency: float = 1.0
    """On a GPU, whole waves of a matmul's tiles, and flash attention, reach these shares of the peak."""
    memory_overlap: float = 1.0
    """Of a GPU kernel's traffic and its arithmetic, this share of the shorter hides behind the longer."""
    kernel_gap_us: float = 0.0
    """Synchronisation between one kernel and the next takes this long. On a GPU it is a kernel's least time."""
    collective_us: float = 0.0
    """Every collective has this fixed cost."""
    collective_dma_share: float = 0.0
    """A collective holds the DMA engines for this share of its latency, during which no weights are prefetched."""
    hop_us: float = 0.0
    """A message takes this long from a chip to its neighbour."""
    ring_start_us: float = 0.0
    ring_step_us: float = 0.0
    """A collective that goes in steps takes this long to start, and this long for each step from chip to chip."""
    peer_us: float = 0.0
    """Synchronising with each other chip of a group adds this much to a collective."""
    link_efficiency: float = 1.0
    """A collective sends at this share of a chip's published link bandwidth."""
    network_start_us: float = 0.0
    """Each pass of a collective over the network, and each send, takes this long to start."""
    network_hop_us: float = 0.0
    network_efficiency: float = 1.0
    """A message takes this long from one node to another, and a collective reaches this share of the network's rate."""
    training_efficiency: float = 1.0
    """A kernel of a training step reaches this share of the rate that it has in a program compiled for inference."""
    exposed_collective_share: float = 1.0
    """In training, the core waits for this share of a tensor-parallel collective. Matmuls beside it hide the rest."""
    host_gflops: float = 50.0
    host_memory_gb_per_s: float = 10.0
    """Operators on the host run at these two rates. They are assumed, as about what one server core sustains."""


class Refusal(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One kind of operator that a device cannot run. `refusals.toml` describes the fields."""

    reason: str
    code: str | None = None
    ops: tuple[str, ...] = ("*",)
    when: str | None = None
    dtypes: tuple[str, ...] = ()
    cores: tuple[str, ...] = ()
    spares_routing: bool = False


class Device(Struct, frozen=True, kw_only=True):
    """An instance, or several that a network joins, described from one logical core or one GPU."""

    name: str
    chip: str
    core: str
    core_kind: CoreKind = "roofline"
    """The kind picks the module in `emulator/cores` that times the kernels."""
    generation: str | None = None
    """The generation is such as `v2` or `sm_90`. A user's own device has none."""
    nodes: int = 1
    cores: int = 1
    """The cores, like the price, are those of all the nodes."""
    cores_per_chip: int = 1
    lnc: int = 1
    """A logical core is made of this many physical ones."""
    multiprocessors: int = 1
    """A GPU has this many streaming multiprocessors."""
    matmul_flops_per_s: dict[str, float]
    multiplies_bytes_as_floats: bool = True
    """Without a peak of their own, 8-bit integers multiply at the 16-bit rate. Otherwise they take the FP32 rate."""
    fallback_dtype: str | None = None
    """The device's compiler casts to this type whatever the device cannot multiply otherwise."""
    elements_per_s: dict[str, float]
    """Each engine other than Tensor handles this many elements a second: its lanes times its clock rate."""
    speed_16_bit: dict[str, float] = {}
    """These kinds of element pass run this many times faster on values of 16 bits or fewer."""
    cast_speed_8_bit: dict[str, float] = {}
    """These engines cast 8-bit values this many times faster than their usual rate."""
    has_transposing_dma: bool = False
    fp8_e4m3_largest: float | None = None
    bandwidth_bytes_per_s: float
    chip_bandwidth_bytes_per_s: float
    memory_stacks: int = 1
    memory_bytes: int
    """This is a core's even share of the memory."""
    cores_per_bank: int = 1
    """This many neighbouring cores pool their shares, and each of them can reach the whole."""
    sbuf_bytes: int | None = None
    pins_pipeline_weights: bool = False
    """The stages of a pipeline keep their weights in SBUF from one call to the next."""
    topology: Topology = "ring"
    link_bytes_per_s: float | None = None
    server_chips: int | None = None
    server_link_bytes_per_s: float | None = None
    network_bytes_per_s: float | None = None
    """A node sends at this rate to the others. It is None where no network for collectives is known."""
    tp_degrees: tuple[int, ...] | None = None
    """The runtime supports only these degrees of tensor parallelism. It is None where no limit is known."""
    host_memory_bytes: int | None = None
    usd_per_hour: float | None = None
    price_date: str | None = None
    price_kind: PriceKind | None = None
    unsupported_ops: tuple[str, ...] = ()
    """The device cannot run the operators that match these patterns."""
    refusals: tuple[Refusal, ...] = ()
    """AWS's compiler refuses these operators."""
    has_older_compiler: bool = False
    """Inf1 needs another compiler than the later chips, for which AWS lists no refusals."""
    constants: Constants = Constants()

    @property
    def bank_bytes(self) -> int:
        """A core can use this much memory while its neighbours are idle."""
        return self.memory_bytes * self.cores_per_bank

    @property
    def node_cores(self) -> int:
        return self.cores // self.nodes

    def on_nodes(self, nodes: int) -> "Device":
        """Return this many of the instance as one device."""
        if nodes == self.nodes:
            return self
        usd_per_hour = None if self.usd_per_hour is None else self.usd_per_hour / self.nodes * nodes
        return replace(self, nodes=nodes, cores=self.node_cores * nodes, usd_per_hour=usd_per_hour)

    def parallel_degrees(self) -> list[int]:
        """List the useful ways to divide a node's cores: by a power of two, or by all or half of their number."""
        cores = self.node_cores
        divisors = (degree for degree in range(1, cores + 1) if cores % degree == 0)
        return [degree for degree in divisors if degree.bit_count() == 1 or degree >= cores // 2]

    def supports_tp(self, tp: int) -> bool:
        """Say whether the runtime can split a layer over `tp` cores. Nothing may recommend a degree that it cannot."""
        return tp <= self.cores and (self.tp_degrees is None or tp in self.tp_degrees)

    def recommended_tp(self) -> list[int]:
        """List the degrees of tensor parallelism that are worth offering, from the least."""
        return [tp for tp in self.tp_degrees or self.parallel_degrees() if self.supports_tp(tp)]

    def matmul_dtype(self, dtype: str) -> str | None:
        """Return the type in which the device multiplies `dtype`: that type itself, or else a wider one that it has."""
        candidates = [dtype]
        if SIZE_BYTES[dtype] == 1 and ("int" not in dtype or self.multiplies_bytes_as_floats):
            candidates += ["bf16", "fp16"]
        candidates.append("fp32")
        if self.fallback_dtype:
            candidates.append(self.fallback_dtype)
        return next((name for name in candidates if name in self.matmul_flops_per_s), None)

    def peak_flops_per_s(self, engine: str, dtype: str) -> float:
        """Return an engine's peak rate for values of one type."""
        if engine == "tensor":
            native = self.matmul_dtype(dtype)
            if native is None:
                raise InputError(
                    f"{self.name} has no {dtype} peak, only {', '.join(self.matmul_flops_per_s)}. "
                    "Add one to its device file, or cast the model with --dtype or --auto-cast."
                )
            return self.matmul_flops_per_s[native]
        speed = 1.0
        if SIZE_BYTES[dtype] <= 2:
            speed = max((self.speed_16_bit.get(kind, 1) for kind in _FAST_PASS_KINDS.get(engine, ())), default=1)
        return self.elements_per_s[engine] * speed
