"""The figures of a diffusion pipeline as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass

from neuronscope.profiler.analysis.job import mean_error_band
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.summary import usd_for
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Diffusion
from neuronscope.traces.units import NS_PER_S


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageFigures:
    """What one batch of images takes. Each call needs the result of the one before, so none overlap."""

    diffusion: Diffusion
    programs: Sequence[ProgramTables]
    """The programs are in the order of their first calls."""
    latency_s: float
    error_band: float | None
    """This is the mean of the programs' bands, weighted by their time. It is None if one of them has none."""
    replicas: int
    images_per_s: float
    usd_per_image: float | None

    @property
    def main(self) -> ProgramTables:
        return max(self.programs, key=lambda program: program.total_ns)

    @property
    def fullest(self) -> ProgramTables:
        """The cores have the least memory to spare while this program runs."""
        return max(self.programs, key=lambda program: program.memory_share)

    @property
    def meets_target(self) -> bool | None:
        target_s = self.diffusion.max_latency_s
        return None if target_s is None else self.latency_s <= target_s

    @property
    def notes(self) -> list[Note]:
        """Return the pipeline's notes, after any warnings that the main program does not give itself."""
        warnings = [
            Note.warning(f"in {program.record.name}, {note.text}")
            for program in self.programs
            for note in program.record.notes
            if note.is_warning and note not in self.main.record.notes
        ]
        return [*warnings, *self.diffusion.notes]

    @property
    def memory_bound_share(self) -> float | None:
        """This is the mean of the programs' memory-bound shares, weighted by their time."""
        shares = [(program.memory_bound_share or 0) * self.share_of(program) for program in self.programs]
        return None if self.main.memory_bound_share is None else sum(shares)

    def share_of(self, program: ProgramTables) -> float:
        return program.total_s / self.latency_s


def image_figures(diffusion: Diffusion, programs: Sequence[ProgramTables]) -> ImageFigures:
    latency_s = sum(program.total_ns for program in programs) / NS_PER_S
    # A program whose guidance pair is split runs twice in each replica of the pipeline.
    replicas = min(program.record.replicas for program in programs)
    images_per_s = replicas * diffusion.batch / latency_s
    return ImageFigures(
        diffusion=diffusion,
        programs=programs,
        latency_s=latency_s,
        error_band=mean_error_band(programs),
        replicas=replicas,
        images_per_s=images_per_s,
        usd_per_image=usd_for(programs[0].record.hardware, 1 / images_per_s),
    )
