"""A compiled program: what the executor computes, and the kernels that the emulator times."""

from msgspec import Struct

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.compiler.memory import MemoryPlan
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.settings.options import Options


class Stage(Struct, frozen=True):
    """What one core runs."""

    kernels: list[Kernel]
    plan: MemoryPlan
    looped_kernels: int | None = None
    """How many of them `--grad-accum` repeats."""


class Program(Struct, frozen=True, kw_only=True):
    graph: Graph
    options: Options
    device: Device
    stages: tuple[Stage, ...]
    model_flops: int
    parameters: int
    weight_bytes: int
    idle_weight_bytes: int
    """Parameters that no kernel reads, such as those folded into constants. They are loaded with the rest."""

    @property
    def peak_memory_bytes(self) -> int:
        """On the fullest core, by the memory plan. It needs no schedule, so set-ups can be searched with it."""
        peaks = [stage.plan.peak_hbm_bytes(self.options.microbatches) for stage in self.stages]
        return max(peaks[0] + self.idle_weight_bytes, *peaks)

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.device.memory_bytes
