"""Turn the flags of AWS's compiler, `neuronx-cc`, into options."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from neuronscope.runtime.hardware.catalog import neuron_instance_names
from neuronscope.traces.errors import InputError, unknown_name
from neuronscope.traces.notes import Note

_OPTION_OF_FLAG = {
    "--auto-cast": "auto_cast",
    "--auto-cast-type": "auto_cast_type",
    "--target": "instance",
    "--lnc": "lnc",
    "-lnc": "lnc",
    "--logical-nc-config": "lnc",
}
_WITHOUT_EFFECT = re.compile(r"-O\d?|--optlevel|--model-type|--verbose|--logfile|--output|--framework")
"""These flags tune the compiler's effort or its files. The estimate is that of a good compiler, whatever they say."""


def read_compiler_flags(given: str | Sequence[Any] | None) -> tuple[dict[str, Any], list[Note]]:
    """Return the options that the flags ask for, and notes on the flags that were skipped."""
    asked = {}
    without_effect = []
    unknown = []
    for flag, values in _flags_in(given):
        if flag in _OPTION_OF_FLAG:
            if not values:
                raise InputError(f"{flag} in compiler_args needs a value. Give one, or leave the flag out.")
            asked[_OPTION_OF_FLAG[flag]] = _option_value(_OPTION_OF_FLAG[flag], values[0])
            unknown += values[1:]
        elif _WITHOUT_EFFECT.fullmatch(flag):
            without_effect.append(" ".join([flag, *values]))
        else:
            unknown.append(" ".join([flag, *values]))
    if asked.get("lnc") == 2 and "instance" not in asked:
        # AWS's compiler takes the target from the machine that it runs on, and Trn2 is the first to pair its cores.
        asked["instance"] = _smallest_instance("trn2")
    notes = []
    if without_effect:
        notes.append(Note(f"Compiler flags that do not change the estimate: {', '.join(without_effect)}."))
    if unknown:
        notes.append(Note(f"Compiler flags that are not emulated, and were skipped: {', '.join(unknown)}."))
    return asked, notes


def skipped_settings(names: Sequence[str]) -> list[Note]:
    """Return a note on these arguments, which have no effect here, and on flags in the environment."""
    skipped = [*names, "NEURON_CC_FLAGS (use compiler_args)"] if os.environ.get("NEURON_CC_FLAGS") else names
    return [Note(f"Settings that are not emulated, and were skipped: {', '.join(skipped)}.")] if skipped else []


def _flags_in(given: str | Sequence[Any] | None) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag with the words that follow it. An item of a list may hold several words."""
    items = given if isinstance(given, list | tuple) else [given or ""]
    try:
        words = [word for item in items for word in shlex.split(str(item))]
    except ValueError as error:
        raise InputError(f"compiler_args cannot be split into words ({error}). Check its quotes.") from error
    starts = [position for position, word in enumerate(words) if position == 0 or word.startswith("-")]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        flag, has_value, value = words[start].partition("=")
        rest = words[start + 1 : end]
        yield flag, [value, *rest] if has_value else rest


def _option_value(option: str, text: str) -> Any:
    if option == "instance":
        return _smallest_instance(text)
    if option == "lnc":
        return int(text) if text.isdecimal() else text
    return "matmult" if text == "matmul" else text  # Scripts spell it both ways.


def _smallest_instance(target: str) -> str:
    """A target names only a chip. The catalog lists the instances of each from the smallest up."""
    by_family: dict[str, str] = {}
    for name in neuron_instance_names():
        by_family.setdefault(name.partition(".")[0], name)
    by_family["trn2n"] = by_family["trn2"]
    if target.lower() not in by_family:
        raise unknown_name("--target in compiler_args:", target, by_family)
    return by_family[target.lower()]
