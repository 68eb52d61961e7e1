"""The arguments of `neuron-profile run` as one string, as measurement files and findings hold them."""

import argparse
import dataclasses
import shlex
from functools import cache
from typing import Any, NoReturn, get_args, get_type_hints

from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(
            f"{message[0].upper()}{message[1:]}. They must be those of `neuron-profile run`; quote a path with spaces."
        )


@cache
def _parser() -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("model", nargs="?")
    for name, hint in (get_type_hints(Request) | get_type_hints(Options)).items():
        kind = (get_args(hint) or (hint,))[0]
        settings: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        if name in ("keep", "price"):
            settings["action"] = "append"
        if name not in ("model", "device_text"):
            parser.add_argument(f"--{name.replace('_', '-')}", **settings)
    return parser


def parse_arguments(text: str) -> tuple[Request, dict[str, Any]]:
    """The model to load, and the compiler's options that were given."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # A backslash may be part of a path.
    lexer.whitespace += "\N{NO-BREAK SPACE}"
    try:
        words = list(lexer)
    except ValueError as error:
        raise InputError(f"{error}. Close the quotation in the arguments.") from error
    given = {name: value for name, value in vars(_parser().parse_args(words)).items() if value is not None}
    request = {field.name: given.pop(field.name) for field in dataclasses.fields(Request) if field.name in given}
    return Request(**request), given
