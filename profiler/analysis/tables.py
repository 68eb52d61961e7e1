"""`Analysis`, the entry point to the tables of a whole trace."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.document import image_section, run_document
from neuronscope.profiler.analysis.images import ImageFigures, image_figures
from neuronscope.profiler.analysis.job import Job
from neuronscope.profiler.analysis.job_document import job_section
from neuronscope.profiler.analysis.operators import PUBLIC_COLUMNS
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import NS_PER_S


class Analysis:
    """A trace's programs, and the tables that span them. Each table is computed on first use."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._call_order = trace.tables["executions"]["program"].to_numpy()
        calls = np.bincount(self._call_order, minlength=len(trace.manifest.programs))
        self.programs = [ProgramTables(trace, number, int(count)) for number, count in enumerate(calls)]
        self.by_time = sorted(self.programs, key=lambda program: -program.total_ns)

    @property
    def main(self) -> ProgramTables:
        """The main program is the one with the most time over all its calls."""
        return self.job.main

    @cached_property
    def unmodelled_ops(self) -> list[str]:
        """These operators have no cost rule. The one with the most time comes first."""
        ops = self.trace.tables["ops"].select(["op", "modelled", "time_ns"]).to_pandas()
        times_ns = ops[~ops["modelled"]].groupby("op")["time_ns"].sum()
        return list(times_ns.sort_values(ascending=False, kind="stable").index)

    @cached_property
    def ops(self) -> pd.DataFrame:
        """The table has the public columns of each operator of each program."""
        if not self.programs:
            return pd.DataFrame(columns=PUBLIC_COLUMNS)
        return pd.concat([program.ops[PUBLIC_COLUMNS] for program in self.programs], ignore_index=True)

    @cached_property
    def job(self) -> Job:
        return Job(self.trace.manifest, self.programs, self._call_order)

    @property
    def leads_with_job(self) -> bool:
        """Views show the whole before any one call. A diffusion pipeline has its own figures for that.

        A measurement's programs may have run side by side, and its calls are repeats that steady the figures.
        """
        manifest = self.trace.manifest
        if manifest.origin == "measured" or manifest.diffusion:
            return False
        return manifest.generation is not None or self.job.calls > 1

    @cached_property
    def image(self) -> ImageFigures | None:
        """These are the figures of a diffusion pipeline as a whole. Any other trace has none."""
        diffusion = self.trace.manifest.diffusion
        return image_figures(diffusion, self.programs) if diffusion else None

    def to_json(self) -> str:
        document = run_document(self.trace.manifest, self.main, self.programs, self.ops)
        document["job"] = job_section(self.job)
        if self.image:
            document |= image_section(self.image, document["notes"])
        return json.dumps(document, allow_nan=False)


class Totals(NamedTuple):
    """Several programs taken together."""

    programs: int
    calls: int
    time_s: float


def totals_of(programs: Sequence[ProgramTables]) -> Totals:
    return Totals(
        programs=len(programs),
        calls=sum(program.calls for program in programs),
        time_s=sum(program.total_ns for program in programs) / NS_PER_S,
    )
