"""How an option is declared: as a field of a record, annotated with its kind and its help.

    tp: Annotated[int, Count("Cores that share each layer.")] = 1

The field gives the name, the type and the default, and the kind checks a value. The command line, the Python API,
`sweep` and `validate` all work from these declarations.
"""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, get_type_hints

from neuronscope.traces.errors import InputError, unknown_name
from neuronscope.traces.settings.dtypes import canonical_dtype, parse_dtype


@dataclass(frozen=True)
class Option:
    """An option of this base kind takes any text."""

    help: str
    metavar: str | None = None

    def parse(self, name: str, value: Any) -> Any:
        """Check a value as a user spelled it, and return it as the field holds it."""
        return str(value)


@dataclass(frozen=True)
class Name(Option):
    """A name or a path."""

    def parse(self, name: str, value: Any) -> str:
        return str(value).strip()


@dataclass(frozen=True)
class Switch(Option):
    """An option that is on or off."""

    def parse(self, name: str, value: Any) -> bool:
        return bool(value)


@dataclass(frozen=True, kw_only=True)
class Count(Option):
    """A whole number of at least 1."""

    most: int | None = None
    why_limited: str = ""

    def parse(self, name: str, value: Any) -> int:
        count = parse_count(flag_of(name), value)
        if self.most is not None and count > self.most:
            raise InputError(f"{flag_of(name)} may be at most {self.most:,}, and not {count:,}. {self.why_limited}")
        return count


@dataclass(frozen=True, kw_only=True)
class Choice(Option):
    """One of a few words, in any letter case. A word that names an element type may be spelled as PyTorch does."""

    choices: tuple[str, ...]
    unset_by: str | None = None
    """This word stands for None, so that a user can take back what a stored program was compiled with."""

    def parse(self, name: str, value: Any) -> str | None:
        as_dtype = canonical_dtype(value).removesuffix("_e4m3")
        allowed = self.choices if self.unset_by is None else (self.unset_by, *self.choices)
        choice = parse_choice(name, as_dtype if as_dtype in allowed else value, allowed)
        return None if choice == self.unset_by else choice


@dataclass(frozen=True, kw_only=True)
class DtypeChoice(Choice):
    """One of a few element types."""

    noun: str = "dtype"
    """An error calls the value this."""

    def parse(self, name: str, value: Any) -> str:
        return parse_dtype(value, self.choices, self.noun)


@dataclass(frozen=True, kw_only=True)
class Repeated(Option):
    """An option whose repeats add up. The field holds all of them as one string."""

    normalize: Callable[[str], str]
    """It is given the values with commas between them, and returns that string."""

    def parse(self, name: str, value: Any) -> str | None:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return self.normalize(text) or None


@cache
def declared_options(record: type) -> dict[str, Option]:
    """Return the options that a record's fields declare, by name."""
    return {
        name: annotation
        for name, hint in get_type_hints(record, include_extras=True).items()
        for annotation in getattr(hint, "__metadata__", ())
        if isinstance(annotation, Option)
    }


def parse_values(record: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check values for a record's options. A value of None means that the option was not given."""
    declared = declared_options(record)
    parsed = {}
    for name, value in values.items():
        if value is None:
            continue
        if name not in declared:
            raise unknown_name("option", name, declared)
        parsed[name] = declared[name].parse(name, value)
    return parsed


def parse_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise unknown_name(f"{name.replace('_', '-')} value", str(value), choices)
    return choice


def parse_count(name: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return value


def split_patterns(text: str | None) -> list[str]:
    return re.findall(r"[^\s,]+", text or "")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_flags(values: Mapping[str, Any]) -> str:
    """Spell options as one shell-quoted string of command-line flags."""
    words: list[str] = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag_of(name) if value else flag_of(f"no_{name}"))
        elif value is not None:
            words += [flag_of(name), str(value)]
    return shlex.join(words)
