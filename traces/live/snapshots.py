"""What a running process publishes, and the private folder where readers find it."""

import getpass
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from neuronscope.traces.errors import FileError
from neuronscope.traces.kinds import CoreKind

FOLDER_VARIABLE = "NEURONSCOPE_LIVE_DIR"
NOT_LISTED = "(not listed yet)"
"""This operator stands for all those of a program that its process has had no time to list."""


class Machine(Struct, frozen=True, order=True):
    """A kind of instance, in logical cores."""

    instance: str
    chip: str
    generation: str
    lnc: int
    cores: int
    cores_per_chip: int
    core_memory_bytes: int
    cores_per_bank: int = 1
    core_kind: CoreKind = "neuron"


class Claim(Struct, frozen=True):
    """The cores of an emulated instance that a process has taken."""

    machine: Machine
    copy: int
    """When an instance is full, a further copy of it appears."""
    cores: tuple[int, ...]


class OperatorGroup(Struct, frozen=True):
    """The operators of one name in one module, added up."""

    op: str
    module: str
    count: int
    time_s: float
    bound: str | None
    intensity: float | None
    ridge: float | None
    roof_flops: int | None = None
    roof_bytes: int | None = None
    """The intensity divides these two figures, which are those of one operator."""
    fused_into: str | None = None


class ProgramState(Struct, frozen=True, kw_only=True):
    """A loaded program, and how often it has run of late."""

    name: str
    model_id: int
    """Programs of one model, such as its paths or lengths, share its weights and its cores."""
    claim: int
    cores: tuple[int, ...]
    latency_s: float
    device_s: float
    model_flops: int
    core_share: float
    """Each core is at work for this share of the device time. Pipeline stages and replicas lower it."""
    weight_bytes: int
    memory_bytes: dict[str, int]
    """The sizes are those on the program's fullest core, keyed by kind of memory."""
    recent_calls: int
    busy_shares: dict[str, float] | None = None
    operators: tuple[OperatorGroup, ...] = ()
    unmodelled_ops: tuple[str, ...] = ()


class Snapshot(Struct, frozen=True, kw_only=True):
    """All that one process publishes about itself."""

    pid: int
    started_s: float
    """The start time tells the process from a later one that reuses its pid."""
    tag: str
    claims: tuple[Claim, ...]
    clock_s: float
    outcomes: dict[str, int]
    """The calls since the start are counted under AWS's names for how they ended."""
    recent_s: float
    """The emulated clock advanced this far in the last few seconds of real time."""
    recent_outcomes: dict[str, int]
    programs: tuple[ProgramState, ...]


def live_folder() -> Path:
    """Return the folder of snapshots, and create it if it does not exist."""
    chosen = os.environ.get(FOLDER_VARIABLE)
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(chosen) if chosen else Path(tempfile.gettempdir(), f"neuronscope-live-{user}")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise FileError(
            f"Cannot use the folder {folder}: {error.strerror}. Set {FOLDER_VARIABLE} to another."
        ) from error
    # Anyone can make a folder of the default name first, so its owner is checked where the system has user ids.
    is_private = found.st_uid == user and found.st_mode == stat.S_IFDIR | 0o700
    if not chosen and isinstance(user, int) and not is_private:
        raise FileError(f"{folder} is not private to you. Remove it, or set {FOLDER_VARIABLE} to another folder.")
    return folder


def snapshot_path(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.json"


def write_snapshot(folder: Path, snapshot: Snapshot) -> None:
    """Replace a process's snapshot in one step, so that no reader sees half of it."""
    temporary = folder / f".{snapshot.pid}.tmp"
    with open(temporary, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(msgspec.json.encode(snapshot))
    temporary.replace(snapshot_path(folder, snapshot.pid))


def _is_alive(snapshot: Snapshot) -> bool:
    try:
        process = psutil.Process(snapshot.pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - snapshot.started_s) < 2
    except (psutil.Error, ValueError):
        return False


def read_snapshots(folder: Path) -> list[Snapshot]:
    """Read the snapshots of living processes, oldest first. Remove those of dead ones, and skip any other file."""
    snapshots = []
    for path in folder.glob("*.json"):
        with suppress(OSError, msgspec.MsgspecError, UnicodeError):
            snapshot = msgspec.json.decode(path.read_bytes(), type=Snapshot)
            if not _is_alive(snapshot):
                path.unlink()
            elif path == snapshot_path(folder, snapshot.pid):
                snapshots.append(snapshot)
    return sorted(snapshots, key=lambda snapshot: (snapshot.started_s, snapshot.pid))
