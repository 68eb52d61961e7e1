"""A compiled program: what the executor computes, and the kernels that the emulator times."""

from collections.abc import Callable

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

    @property
    def pass_starts(self) -> list[int]:
        """The passes begin at these kernels. Training has three passes, and inference has one."""
        passes = self.plan.passes
        return [0, passes.first_backward, passes.first_update] if passes else [0]


class Program(Struct, frozen=True, kw_only=True):
    """A graph compiled for one device and one set of options, with a stage for each step of the pipeline."""

    graph: Graph
    options: Options
    device: Device
    stages: tuple[Stage, ...]
    model_flops: int
    parameters: int
    trainable_parameters: int
    weight_bytes: int
    idle_weight_bytes: int
    """No kernel reads these parameters, as when they were folded into constants, but they are loaded with the rest."""
    resident_bytes: tuple[int, ...] = ()
    """Where programs take turns on the same cores, each stage's core also holds this much of the others' weights."""
    spell_out: Callable[[], Graph] | None = None
    """If `graph` has a training step's stand-ins, or copies of repeated layers, this derives one that can be run."""

    def executable(self) -> Graph:
        """Return the graph that the executor computes."""
        return self.spell_out() if self.spell_out else self.graph

    @property
    def stage_weight_bytes(self) -> list[int]:
        """A core of each stage holds this much of the program's own weights."""
        sizes = [
            sum(placement.hbm_bytes for placement in stage.plan.placements.values() if placement.kind == "weights")
            for stage in self.stages
        ]
        sizes[0] += self.idle_weight_bytes
        return sizes

    def _stage_peaks_bytes(self) -> list[int]:
        peaks = [stage.plan.peak_hbm_bytes(self.options.microbatches) for stage in self.stages]
        peaks[0] += self.idle_weight_bytes
        for stage, size_bytes in enumerate(self.resident_bytes):
            peaks[stage] += size_bytes
        return peaks

    @property
    def peak_memory_bytes(self) -> int:
        """The peak is that of the fullest core's memory plan. It needs no schedule, so a search can use it."""
        return max(self._stage_peaks_bytes())

    @property
    def memory_capacity_bytes(self) -> int:
        """The fullest core has this much memory.

        Where cores share a bank, it is what that core could take if all grew alike until some bank was full. That is
        the whole bank for a core alone, and half of it for two that hold the same. Cores are taken in order: the ranks
        of a stage, the stages of a replica, and then the replicas.
        """
        device = self.device
        if device.cores_per_bank == 1:
            return device.memory_bytes
        cores = [peak for peak in self._stage_peaks_bytes() for _ in range(self.options.ranks)] * self.options.dp
        firsts = range(0, len(cores), device.cores_per_bank)
        fullest_bank_bytes = max(sum(cores[first : first + device.cores_per_bank]) for first in firsts)
        if not fullest_bank_bytes:
            return device.bank_bytes
        return device.bank_bytes * max(cores) // fullest_bank_bytes

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.memory_capacity_bytes
