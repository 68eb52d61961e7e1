"""A compiled program: what the executor computes, and the kernels that the emulator times."""

from msgspec import Struct

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.compiler.memory import MemoryPlan
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.settings.options import Options


class Stage(Struct, frozen=True):
    """The kernels that one core runs, with their memory plan."""

    kernels: list[Kernel]
    plan: MemoryPlan
    looped_kernels: int | None = None
    """`--grad-accum` repeats this many of the kernels, from the first on."""


class Program(Struct, frozen=True, kw_only=True):
    """A graph compiled for one device and one set of options, with a stage for each step of the pipeline."""

    graph: Graph
    options: Options
    device: Device
    stages: tuple[Stage, ...]
    model_flops: int
    parameters: int
    weight_bytes: int
    idle_weight_bytes: int
    """No kernel reads these parameters, as when they were folded into constants, but they are loaded with the rest."""

    @property
    def peak_memory_bytes(self) -> int:
        """The peak is that of the fullest core's memory plan. It needs no schedule, so a search can use it."""
        peaks = [stage.plan.peak_hbm_bytes(self.options.microbatches) for stage in self.stages]
        return max(peaks[0] + self.idle_weight_bytes, *peaks)

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.device.memory_bytes
