"""How an option is declared: as a field of a record, annotated with its kind and its help.

    tp: Annotated[int, Count("Cores that share each layer.")] = 1

The field gives the name, the type and the default, and the kind checks a value. The command line, the Python API,
`sweep` and `validate` all work from these declarations.
"""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any, ClassVar, get_type_hints

from neuronscope.traces.errors import InputError, unknown_name
from neuronscope.traces.settings.dtypes import canonical_dtype, parse_dtype


@dataclass(frozen=True)
class Option:
    """An option of this base kind takes any text."""

    given_as: ClassVar[Any] = str
    """The command line gives the value in this type."""

    help: str
    metavar: str | None = None
    _: KW_ONLY
    when_unset: str | None = None
    """Where the field's default is None, the help names this as the default."""
    listed_last: bool = False
    """The help and the rows of a sweep name such an option after the others."""

    def parse(self, name: str, value: Any) -> Any:
        """Check a value as a user spelled it, and return it as the field holds it."""
        return str(value)

    def split_list(self, name: str, given: Any) -> list[Any]:
        """Return the values that `sweep` should try. Free text is one value, whatever commas it holds."""
        return [given]

    def describe(self, default: Any) -> str:
        """Return the help text, for a field with this default."""
        shown = self.when_unset if default is None else default
        return self.help if shown is None else f"{self.help} Default: {shown}."


@dataclass(frozen=True)
class Name(Option):
    """A name or a path."""

    def parse(self, name: str, value: Any) -> str:
        return str(value).strip()

    def split_list(self, name: str, given: str) -> list[Any]:
        items = _list_items(given)
        if not items:
            raise InputError(f"{flag_of(name)} takes a value, and not '{given}'.")
        return items


@dataclass(frozen=True, kw_only=True)
class Switch(Option):
    """An option that is on or off."""

    given_as = bool

    has_negative: bool = True
    """The command line also has a `--no-` flag for it."""

    def parse(self, name: str, value: Any) -> bool:
        return bool(value)

    def describe(self, default: bool | None) -> str:
        if default is None or not self.has_negative:
            return super().describe(None)
        return super().describe("on" if default else "off")


@dataclass(frozen=True, kw_only=True)
class Count(Option):
    """A whole number of at least 1."""

    given_as = int

    most: int | None = None
    why_limited: str = ""

    def parse(self, name: str, value: Any) -> int:
        count = parse_count(flag_of(name), value)
        if self.most is not None and count > self.most:
            raise InputError(f"{flag_of(name)} may be at most {self.most:,}, and not {count:,}. {self.why_limited}")
        return count

    def split_list(self, name: str, given: str) -> list[Any]:
        items = _list_items(given)
        if not items or not all(re.fullmatch(r"[1-9][0-9]{0,11}", item) for item in items):
            raise InputError(
                f"{flag_of(name)} takes whole numbers from 1 with commas between, as in 1,8,1024, and not '{given}'."
            )
        return [int(item) for item in items]


@dataclass(frozen=True, kw_only=True)
class Level(Option):
    """One of a few whole numbers."""

    given_as = int

    levels: tuple[int, ...]

    def parse(self, name: str, value: Any) -> int:
        spellings = [str(level) for level in self.levels]
        if str(value) not in spellings:
            raise InputError(
                f"{flag_of(name)} takes {', '.join(spellings[:-1])} or {spellings[-1]}, and not '{value}'."
            )
        return int(value)

    def split_list(self, name: str, given: str) -> list[Any]:
        return [self.parse(name, item) for item in _list_items(given) or [given]]


@dataclass(frozen=True, kw_only=True)
class Choice(Name):
    """One of a few words, in any letter case. A word that names an element type may be spelled as PyTorch does."""

    choices: tuple[str, ...]
    unset_by: str | None = None
    """This word stands for None, so that a user can take back what a stored program was compiled with."""

    def parse(self, name: str, value: Any) -> Any:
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

    given_as = list[str]

    normalize: Callable[[str], str]
    """This function is given the values with commas between them, and returns that string."""
    is_swept: bool = True
    """Where this is False, `sweep` takes all the repeats together as one value."""

    def parse(self, name: str, value: Any) -> str | None:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return self.normalize(text) or None

    def split_list(self, name: str, given: list[str]) -> list[Any]:
        """Commas separate the values of the first flag, and each further flag adds to all of them."""
        if not self.is_swept:
            return [",".join(given)]
        first, *further = given
        return [" ".join([value, *further]) for value in first.split(",")]

    def describe(self, default: Any) -> str:
        return f"{super().describe(default)} It may be repeated."


def _list_items(text: str) -> list[str]:
    items = [item.strip() for item in re.split("[,;]", text)]
    return [item for item in items if item]


@cache
def declared_options(record: type) -> dict[str, Option]:
    """Return the options that a record's fields declare, by name, in the order of the fields."""
    options = {}
    for name, hint in get_type_hints(record, include_extras=True).items():
        for annotation in getattr(hint, "__metadata__", ()):
            if isinstance(annotation, Option):
                options[name] = annotation
    return options


def listed_options(record: type) -> dict[str, Option]:
    """Return a record's options in the order in which a user sees them."""
    return dict(sorted(declared_options(record).items(), key=lambda entry: entry[1].listed_last))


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
    """Split a list of module patterns, which commas or spaces separate."""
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
