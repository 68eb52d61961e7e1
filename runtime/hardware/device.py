"""What the compiler and the emulator know of the hardware."""

from typing import Literal

from msgspec import Struct

from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.dtypes import SIZE_BYTES

CoreKind = Literal["neuron", "roofline"]
Topology = Literal["chain", "ring", "torus", "switch"]

ARRAY_SIZE = 128
"""Rows and columns of the systolic array, and lanes of the other engines, on every NeuronCore that publishes them."""


class Constants(Struct, frozen=True, forbid_unknown_fields=True):
    """What AWS does not publish. The defaults describe an ideal machine."""

    launch_us: float = 0.0
    """Host time to start a call and collect its result."""
    host_copy_gb_per_s: float | None = None
    """Rate of input and output copies. None where host and device share memory."""
    dma_efficiency: float = 1.0
    """Share of the published DMA rate that compiled programs reach."""
    engine_overlap: float = 1.0
    """Share of the shorter of two consecutive steps, on different engines, that hides behind the longer."""
    tile_stall_cycles: float = 0.0
    """Cycles that each matmul instruction loses to loading its stationary tile and to synchronisation."""
    kernel_gap_us: float = 0.0
    """Synchronisation between one kernel and the next."""
    collective_us: float = 0.0
    """Fixed cost of a collective."""
    collective_dma_share: float = 0.0
    """Share of a collective's time for which it holds the DMA engines, so that no weights are prefetched."""
    hop_us: float = 0.0
    """Latency of one step from chip to chip."""
    link_efficiency: float = 1.0
    """Share of a chip's link bandwidth, as published, that a collective sends."""
    host_gflops: float = 50.0
    host_memory_gb_per_s: float = 10.0
    """For operators that fall back to the host. Assumed, not fitted: about what one server core sustains."""


class Device(Struct, frozen=True, kw_only=True):
    """An instance, described from one logical core."""

    name: str
    chip: str
    core: str
    core_kind: CoreKind = "roofline"
    """It picks the module in `emulator/cores` that times the kernels."""
    generation: str | None = None
    """Such as `v2`. None for a user's own device, which has no tiles, on-chip buffer or instruction costs."""
    cores: int = 1
    cores_per_chip: int = 1
    lnc: int = 1
    matmul_flops_per_s: dict[str, float]
    multiplies_bytes_as_floats: bool = True
    """Without a peak of their own, 8-bit integers multiply at the 16-bit rate. Otherwise they take the FP32 rate."""
    fallback_dtype: str | None = None
    """Its compiler casts to this type whatever the device cannot multiply otherwise."""
    elements_per_s: dict[str, float]
    """For each other engine: lanes x clock."""
    speed_16_bit: dict[str, float] = {}
    cast_speed_8_bit: dict[str, float] = {}
    fp8_e4m3_largest: float | None = None
    bandwidth_bytes_per_s: float
    chip_bandwidth_bytes_per_s: float
    memory_stacks: int = 1
    memory_bytes: int
    sbuf_bytes: int | None = None
    pins_pipeline_weights: bool = False
    topology: Topology = "ring"
    link_bytes_per_s: float | None = None
    server_chips: int | None = None
    server_link_bytes_per_s: float | None = None
    host_memory_bytes: int | None = None
    usd_per_hour: float | None = None
    price_date: str | None = None
    unsupported_ops: tuple[str, ...] = ()
    """Patterns of the operators that it has no form of."""
    constants: Constants = Constants()

    def parallel_degrees(self, cores: int | None = None) -> list[int]:
        """The powers of two that divide its cores, and all or half of them."""
        cores = cores or self.cores
        divisors = (degree for degree in range(1, cores + 1) if cores % degree == 0)
        return [degree for degree in divisors if degree & (degree - 1) == 0 or degree >= cores // 2]

    def matmul_dtype(self, dtype: str) -> str | None:
        """The type in which the device multiplies `dtype`: itself, or else a wider one that it has."""
        candidates = [dtype]
        if SIZE_BYTES[dtype] == 1 and ("int" not in dtype or self.multiplies_bytes_as_floats):
            candidates += ["bf16", "fp16"]
        candidates.append("fp32")
        if self.fallback_dtype:
            candidates.append(self.fallback_dtype)
        return next((name for name in candidates if name in self.matmul_flops_per_s), None)

    def peak_flops_per_s(self, engine: str, dtype: str) -> float:
        if engine == "tensor":
            native = self.matmul_dtype(dtype)
            if native is None:
                raise InputError(
                    f"{self.name} has no {dtype} peak, only {', '.join(self.matmul_flops_per_s)}. "
                    "Add one to its device file, or cast the model with --dtype or --auto-cast."
                )
            return self.matmul_flops_per_s[native]
        kinds = {"vector": ("scale", "combine"), "scalar": ("bias",)}.get(engine, ())
        modes = [self.speed_16_bit.get(kind, 1) for kind in kinds if SIZE_BYTES[dtype] <= 2]
        return self.elements_per_s[engine] * max(modes, default=1)
