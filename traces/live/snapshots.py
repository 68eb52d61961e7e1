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

FOLDER_VARIABLE = "NEURONSCOPE_LIVE_DIR"


class Machine(Struct, frozen=True, order=True):
    """A kind of instance, in logical cores."""

    instance: str
    chip: str
    generation: str
    lnc: int
    cores: int
    cores_per_chip: int
    core_memory_bytes: int


class Claim(Struct, frozen=True):
    machine: Machine
    copy: int
    """When an instance is full, a further copy of it appears."""
    cores: tuple[int, ...]


class OperatorGroup(Struct, frozen=True):
    op: str
    module: str
    count: int
    time_s: float
    bound: str | None
    intensity: float | None
    ridge: float | None


class ProgramState(Struct, frozen=True, kw_only=True):
    name: str
    model_id: int
    """Programs of one model, such as its paths or lengths, share its weights and its cores."""
    claim: int
    cores: tuple[int, ...]
    latency_s: float
    device_s: float
    model_flops: int
    core_share: float
    """How much of the device time each of its cores is at work: less with pipeline stages and replicas."""
    weight_bytes: int
    memory_bytes: dict[str, int]
    """By kind, on its fullest core."""
    recent_calls: int
    busy_shares: dict[str, float] | None = None
    operators: tuple[OperatorGroup, ...] = ()
    unmodelled_ops: tuple[str, ...] = ()


class Snapshot(Struct, frozen=True, kw_only=True):
    pid: int
    started_s: float
    """With the pid, it names the process even after that number is reused."""
    tag: str
    claims: tuple[Claim, ...]
    clock_s: float
    outcomes: dict[str, int]
    """Calls since the start, by AWS's names for how they ended."""
    recent_s: float
    """The last few seconds of real time, on the emulated clock."""
    recent_outcomes: dict[str, int]
    programs: tuple[ProgramState, ...]


def live_folder() -> Path:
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
    # Anyone can make a folder of the default name first.
    if not chosen and isinstance(user, int) and (found.st_uid != user or found.st_mode != stat.S_IFDIR | 0o700):
        raise FileError(f"{folder} is not private to you. Remove it, or set {FOLDER_VARIABLE} to another folder.")
    return folder


def snapshot_path(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.json"


def write_snapshot(folder: Path, snapshot: Snapshot) -> None:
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
    """Those of living processes, oldest first. Those of dead ones are removed, and anything else is passed over."""
    snapshots = []
    for path in folder.glob("*.json"):
        with suppress(OSError, msgspec.MsgspecError, UnicodeError):
            snapshot = msgspec.json.decode(path.read_bytes(), type=Snapshot)
            if not _is_alive(snapshot):
                path.unlink()
            elif path == snapshot_path(folder, snapshot.pid):
                snapshots.append(snapshot)
    return sorted(snapshots, key=lambda snapshot: (snapshot.started_s, snapshot.pid))
