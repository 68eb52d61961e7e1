"""Read a folder with a PyTorch profiler trace for each rank of a job."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from msgspec.structs import replace

from neuronscope.profiler.analysis.utilization import busy_until_ns
from neuronscope.profiler.measured.kineto import Job
from neuronscope.traces.errors import FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.recordings import Rank
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import plural

_RANK_IN_NAME = re.compile(r"rank[-_ ]?(\d{1,7})", re.IGNORECASE)
_NOTABLE_SHARE = 0.05
"""Ranks that differ by less than this share of their recording are in step."""


class RankFile(NamedTuple):
    trace: Trace
    job: Job


def read_ranks(folder: Path, read: Callable[[Path], RankFile | None]) -> Trace | None:
    """Return the straggler's trace, with every rank's split. Return None if the folder has no traces.

    Only one trace is in memory at a time, so the one that is shown may be read twice.
    """
    paths = sorted(path for path in folder.iterdir() if _may_be_trace(path))
    splits: dict[Path, Rank] = {}
    ranks: dict[Path, int | None] = {}
    world_size = 0
    last = None
    for path in paths:
        opened = read(path)
        if opened is None or not opened.trace.manifest.programs[0].knows_host:
            continue
        last = path, opened.trace
        ranks[path] = _rank_of(path, opened.job)
        splits[path] = _split(opened.trace, ranks[path] or 0, path.name)
        world_size = max(world_size, opened.job.world_size or 0)
    if last is None:
        return None

    notes = []
    if others := [path.name for path in paths if path not in splits]:
        notes.append(Note(f"These files are not PyTorch profiler traces, and were not read: {', '.join(others)}."))
    if len(splits) == 1:
        return last[1].with_program(notes=(*last[1].manifest.programs[0].notes, *notes))
    _check_ranks(folder, ranks)
    ordered = sorted(splits.values(), key=lambda split: split.rank)
    if len(ordered) < world_size:
        notes.append(Note.warning(f"the folder has {len(ordered)} of the job's {plural(world_size, 'rank')}."))
    straggler = None
    if len({split.steps for split in ordered}) > 1:
        notes.append(Note.warning("the ranks recorded different numbers of steps, so they cannot be compared."))
    else:
        straggler = _straggler(ordered)

    shown = straggler or ordered[0]
    opened = None if shown.file == last[0].name else read(folder / shown.file)
    trace = opened.trace if opened else last[1]
    (record,) = trace.manifest.programs
    assert record.measured is not None
    measured = replace(record.measured, ranks=tuple(ordered), straggler=straggler.rank if straggler else None)
    name = f"{folder.resolve().name}, rank {shown.rank}"
    return trace.with_program(name=name, measured=measured, notes=(*record.notes, *notes))


def _may_be_trace(path: Path) -> bool:
    """A copy made by macOS holds a hidden file beside each real one."""
    return path.name.lower().endswith((".json", ".json.gz")) and not path.name.startswith(".") and path.is_file()


def _rank_of(path: Path, job: Job) -> int | None:
    if job.rank is not None and job.rank >= 0:
        return job.rank
    match = _RANK_IN_NAME.search(path.name)
    return int(match[1]) if match else None


def _check_ranks(folder: Path, ranks: dict[Path, int | None]) -> None:
    seen: dict[int, Path] = {}
    for path, rank in ranks.items():
        if rank is None:
            raise FileError(
                f"{folder} holds several traces, but {path.name} does not say which rank it is. Name one file, or put "
                "each file's rank in its name, as in rank0.json."
            )
        if seen.setdefault(rank, path) != path:
            raise FileError(
                f"{seen[rank].name} and {path.name} in {folder} are both of rank {rank}. Name one file, or give each "
                "recording a folder of its own."
            )


def _split(trace: Trace, rank: int, file: str) -> Rank:
    (record,) = trace.manifest.programs
    assert record.measured is not None
    ops = trace.tables["ops"]

    def time_ns(limiter: str) -> int:
        return int(ops["time_ns"].filter(pc.equal(ops["limiter"], limiter)).to_numpy().sum())

    communication_ns, gaps_ns = time_ns("link"), time_ns("overhead")
    intervals = trace.tables["intervals"]
    transfers = intervals.filter(pc.equal(intervals["lane"], "link")).to_pandas()
    return Rank(
        rank=rank,
        file=file,
        steps=record.measured.steps or 0,
        work_ns=record.device_ns - communication_ns - gaps_ns,
        communication_ns=communication_ns,
        idle_ns=record.host_ns + gaps_ns,
        collectives_ns=round(busy_until_ns(transfers, np.array([record.device_ns]))[0]),
    )


def _straggler(ranks: Sequence[Rank]) -> Rank | None:
    """Find the rank that the others wait for.

    A collective ends for all ranks at once, so it is shortest on the rank that joins it last. Where the collectives do
    not tell the ranks apart, the straggler is the one with the most work.
    """
    notable_ns = _NOTABLE_SHARE * max(rank.work_ns + rank.communication_ns + rank.idle_ns for rank in ranks)
    last_to_join = min(ranks, key=lambda rank: rank.collectives_ns)
    if max(rank.collectives_ns for rank in ranks) - last_to_join.collectives_ns > notable_ns:
        return last_to_join
    busiest = max(ranks, key=lambda rank: rank.work_ns)
    return busiest if busiest.work_ns - min(rank.work_ns for rank in ranks) > notable_ns else None
