"""Parse the `args` of a measurement, with the flags by which `run` or `plan` takes a set-up."""

import dataclasses
import shlex
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from neuronscope.runtime.frontends.models.reference import parse_model
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options
from neuronscope.viewer.api.service_flags import ServiceFlags, grid_of, service_of
from neuronscope.viewer.cli.declared_flags import FlagsOf
from neuronscope.viewer.cli.flags import CompileFlags, Model, ModelFlags, with_flag_groups

if TYPE_CHECKING:
    from neuronscope.profiler.validation.serving import ServiceSetUp


def _remedy(command: str | None) -> str:
    return f"They must be those of `neuron-profile {command}`; quote a path with spaces."


def _check_all_known(invocation: typer.Context, model: str | None) -> None:
    unknown = list(invocation.args)
    if model is not None and model.startswith("-"):  # An unknown flag lands here if no model comes before it.
        unknown.insert(0, model)
    if unknown:
        raise InputError(f"Unrecognized arguments: {' '.join(unknown)}. {_remedy(invocation.info_name)}")


def _run_flags(
    *, invocation: typer.Context, model: Model = None, model_flags: ModelFlags, compile_flags: CompileFlags
) -> tuple[Request, dict[str, Any]]:
    _check_all_known(invocation, model)
    return Request(model=model, **model_flags), compile_flags


def _plan_flags(
    *,
    invocation: typer.Context,
    model: Model = None,
    service_flags: ServiceFlags,
    model_lists: Annotated[dict[str, list[Any]], FlagsOf(Request, takes_lists=True)],
    compile_lists: Annotated[dict[str, list[Any]], FlagsOf(Options, takes_lists=True)],
) -> tuple[str | None, ServiceFlags, dict[str, list[Any]]]:
    _check_all_known(invocation, model)
    return model, service_flags, model_lists | compile_lists


@cache
def _command(flags: Callable[..., Any]) -> Any:
    app = typer.Typer(add_completion=False)
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(add_help_option=False, context_settings=settings)(with_flag_groups(flags, add_verbose=False))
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


def _parse(name: str, flags: Callable[..., Any], text: str) -> Any:
    command = _command(flags)
    try:
        with command.make_context(name, _split_words(text)) as invocation:
            return command.invoke(invocation)
    except typer.TyperException as error:
        raise InputError(f"{error.format_message().rstrip('.')}. {_remedy(name)}") from error


def parse_row_arguments(text: str) -> tuple[Request, dict[str, Any]]:
    """Return the model to load, and the compiler's options that were given."""
    set_up: tuple[Request, dict[str, Any]] = _parse("run", _run_flags, text)
    return set_up


def parse_service_arguments(text: str, folder: Path) -> "ServiceSetUp":
    """Return the service that a row describes. Its paths start from `folder`."""
    from neuronscope.profiler.validation.predict import instance_in

    model, flags, lists = _parse("plan", _plan_flags, text)
    if flags.max_ttft or flags.max_tpot or flags.max_latency:
        raise InputError("A measurement is of one instance under its load. Leave out the targets, such as --max-ttft.")
    if flags.requests:
        flags = dataclasses.replace(flags, requests=str(folder / flags.requests.replace("\\", "/")))
    if flags.draft:
        flags = dataclasses.replace(flags, draft=parse_model(flags.draft).resolve_in(folder).text)
    if "instance" in lists:
        lists["instance"] = [instance_in(folder, instance) for instance in lists["instance"]]
    service = service_of(flags)
    return parse_model(model).resolve_in(folder).text, grid_of(lists, service), service
