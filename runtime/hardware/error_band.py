"""How far to trust an estimate, from the errors that calibration found on architectures that it had left out."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from neuronscope.runtime.hardware.catalog import read_data
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.units import format_share, plural

MIN_ARCHITECTURES = 3
"""A band is given only if at least this many architectures were measured on a generation of core."""
WELL_MEASURED_SHARE = 0.15
"""A kind of work is covered wholly if it took this share of some measurement. Otherwise, up to twice its share is."""
MAX_UNCOVERED_SHARE = 0.1
"""With more of its time than this in work that no measurement covers, a result has no band."""


class KindOfWork(Struct, frozen=True):
    """What the measurements say about one kind of work."""

    band: float
    """Three quarters of the measured time of this kind lay in rows whose error was within this."""
    largest_share: float
    """The kind took at most this share of any one measurement."""


class Evidence(Struct, frozen=True, omit_defaults=True):
    """What was measured on one generation of NeuronCore, or on GPUs."""

    architectures: int = 0
    """Each of this many architectures was left out in turn. They are those of models or, on GPUs, of the GPUs."""
    rows: int = 0
    rows_inside: int = 0
    rows_slower: int = 0
    """With their architecture left out, this many rows were inside their band, and this many slower than it."""
    kinds: dict[str, KindOfWork] = {}
    gpus: tuple[str, ...] = ()
    """These GPUs were measured."""


def evidence_for(device: Device, *, is_training: bool = False) -> Evidence:
    is_gpu = device.core_kind == "gpu"
    name = "gpu" if is_gpu else device.generation
    table = read_data("calibrated.toml")["bands"].get(f"{name}_training" if is_training else name, {})
    evidence = msgspec.convert(table, Evidence)
    return Evidence() if is_gpu and device.chip not in evidence.gpus else evidence


def is_validated(device: Device) -> bool:
    return evidence_for(device).architectures >= MIN_ARCHITECTURES


def uncovered_shares(shares: Mapping[str, float], kinds: Mapping[str, KindOfWork]) -> dict[str, float]:
    """Return the shares of a program's time that the measurements do not cover, by kind of work, largest first."""
    uncovered = {}
    for kind, share in shares.items():
        largest_share = kinds[kind].largest_share if kind in kinds else 0
        if largest_share < WELL_MEASURED_SHARE and share > 2 * largest_share:
            uncovered[kind] = share - 2 * largest_share
    return dict(sorted(uncovered.items(), key=lambda item: -item[1]))


def mixed_band(shares: Mapping[str, float], kinds: Mapping[str, KindOfWork]) -> float:
    """Average the kinds' bands by their shares of the time. Time that is not covered may be wrong by all of itself."""
    uncovered = uncovered_shares(shares, kinds)
    covered = sum(
        (share - uncovered.get(kind, 0)) * kinds[kind].band for kind, share in shares.items() if kind in kinds
    )
    return covered + sum(uncovered.values())


def error_band(device: Device, shares: Mapping[str, float], *, is_training: bool = False) -> tuple[float | None, str]:
    """Return the relative error to expect and what it rests on, or else None and the reason that there is none.

    `shares` divide the program's time among kinds of work.
    """
    evidence = evidence_for(device, is_training=is_training)
    if not evidence.architectures:
        return None, f"{'no training step' if is_training else 'nothing'} was measured on {device.core}"
    if evidence.architectures < MIN_ARCHITECTURES:
        return None, f"too little was measured on {device.core}: {plural(evidence.architectures, 'architecture')}"

    uncovered = uncovered_shares(shares, evidence.kinds)
    if sum(uncovered.values()) > MAX_UNCOVERED_SHARE:
        largest = [f"{kind} ({format_share(shares[kind])} of the time)" for kind in list(uncovered)[:2]]
        return None, f"measurements do not cover this much of {' or '.join(largest)}"
    where, left_out = ("GPUs", "GPU") if evidence.gpus else (device.core, "architecture")
    measured = "training steps" if is_training else "measurements"
    basis = (
        f"it follows from this program's kinds of work, and {evidence.rows_inside} of {evidence.rows} {measured} on "
        f"{where} fell within theirs when their {left_out} was left out of the fit. "
    )
    outside = evidence.rows - evidence.rows_inside
    if evidence.rows_slower:
        basis += f"Real software was slower in {evidence.rows_slower} of the other {outside}"
    else:
        basis += f"Real software was faster in the other {outside}"
    if evidence.gpus:
        basis += ". Most of them are of single operators"
    return round(mixed_band(shares, evidence.kinds), 3), basis
