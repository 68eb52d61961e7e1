"""Turn the declarations of options into typer's flags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from neuronscope.runtime.hardware.catalog import INSTANCE_GROUPS, instance_names
from neuronscope.traces.settings.declaration import (
    Choice,
    Count,
    Option,
    Switch,
    declared_options,
    flag_of,
    listed_options,
)


@dataclass(frozen=True)
class FlagsOf:
    """A mark on a command's parameter, which then stands for a flag for each option that a record declares.

    The parameter receives a dict of the options that the user gave, unchecked.
    """

    record: type
    takes_lists: bool = False
    """Each flag takes a list with commas between, and the dict holds lists."""

    def annotations(self) -> dict[str, Any]:
        """Return the annotation from which typer makes each flag, by name."""
        annotations = {}
        for name, option in listed_options(self.record).items():
            flag = typer_option(self.record, name, takes_list=self.takes_lists)
            given_as = option.given_as
            if self.takes_lists and given_as is int:
                given_as = str
                flag.metavar = "N,N…"
            annotations[name] = Annotated[given_as | None, flag]
        return annotations

    def gather(self, **values: Any) -> dict[str, Any]:
        """Return the options that were given, from the values of all the flags."""
        given = {name: value for name, value in values.items() if value is not None}
        if not self.takes_lists:
            return given
        declared = declared_options(self.record)
        return {name: declared[name].split_list(name, value) for name, value in given.items()}


def typer_option(record: type, name: str, *, takes_list: bool = False) -> Any:
    """Make the flag for one option. Its value is checked later, by the declaration, which allows any spelling."""
    option = declared_options(record)[name]
    help_text = option.describe(default=getattr(record(), name))
    flag = flag_of(name)
    if isinstance(option, Switch):
        return typer.Option(f"{flag}/{flag_of(f'no_{name}')}" if option.has_negative else flag, help=help_text)
    completion = _completion(name, option, takes_list=takes_list)
    return typer.Option(flag, metavar=_metavar(option), help=help_text, autocompletion=completion)


def _metavar(option: Option) -> str | None:
    if option.metavar is not None:
        return option.metavar
    if isinstance(option, Choice):
        return "|".join(option.choices)
    return "N" if isinstance(option, Count) else None


def _completion(name: str, option: Option, *, takes_list: bool) -> Callable[[str], list[str]] | None:
    """Return the function with which the shell completes a value, if the option's values are known."""
    words: Sequence[str]
    if isinstance(option, Choice):
        words = option.choices
    elif name == "instance":  # The catalog of hardware is in a higher layer than the declarations.
        words = [*INSTANCE_GROUPS, *instance_names()] if takes_list else instance_names()
    else:
        return None

    def complete(incomplete: str) -> list[str]:
        earlier, comma, last = incomplete.rpartition(",") if takes_list else ("", "", incomplete)
        return [earlier + comma + word for word in words if word.startswith(last.lower())]

    return complete
