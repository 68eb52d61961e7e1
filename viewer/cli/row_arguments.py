"""Parse the `args` of a measurement, with the flags by which `run` takes a model and the compiler's options."""

import shlex
from functools import cache
from typing import Any

import typer

from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError
from neuronscope.viewer.cli.flags import CompileFlags, Model, ModelFlags, with_flag_groups

_REMEDY = "They must be those of `neuron-profile run`; quote a path with spaces."


def _set_up(
    *, invocation: typer.Context, model: Model = None, model_flags: ModelFlags, compile_flags: CompileFlags
) -> tuple[Request, dict[str, Any]]:
    unknown = list(invocation.args)
    if model is not None and model.startswith("-"):  # An unknown flag lands here if no model comes before it.
        unknown.insert(0, model)
    if unknown:
        raise InputError(f"Unrecognized arguments: {' '.join(unknown)}. {_REMEDY}")
    return Request(model=model, **model_flags), compile_flags


@cache
def _command() -> Any:
    app = typer.Typer(add_completion=False)
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(add_help_option=False, context_settings=settings)(with_flag_groups(_set_up, add_verbose=False))
    return typer.main.get_command(app)


def _split_words(text: str) -> list[str]:
    """Split a cell as a shell would, except that it may come from a spreadsheet on Windows."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.whitespace += "\N{NO-BREAK SPACE}"
    lexer.escape = ""  # A backslash may be part of a path.
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise InputError(f"{error}. Close the quotation in the arguments.") from error


def parse_row_arguments(text: str) -> tuple[Request, dict[str, Any]]:
    """Return the model to load, and the compiler's options that were given."""
    command = _command()
    try:
        with command.make_context("run", _split_words(text)) as invocation:
            set_up: tuple[Request, dict[str, Any]] = command.invoke(invocation)
    except typer.TyperException as error:
        raise InputError(f"{error.format_message().rstrip('.')}. {_REMEDY}") from error
    return set_up
