"""What both commands share: an error becomes one message and an exit status."""

import atexit
import gc
import sys

import typer

from neuronscope.traces.errors import NeuronscopeError, describe
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.signals import INTERRUPTED_STATUS, Interrupter, handling_stop_signals
from neuronscope.viewer.cli.streams import end_result, reopen_standard_streams

COLLECT_AFTER_OBJECTS = 200_000
"""Importing PyTorch and building graphs make millions of lasting objects, which Python would keep scanning."""


def make_app() -> typer.Typer:
    return typer.Typer(
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def run_command(app: typer.Typer, name: str, arguments: list[str] | None) -> None:
    """Run a command, on the arguments of this process unless others are given."""
    arguments = sys.argv[1:] if arguments is None else arguments
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    atexit.register(gc.freeze)  # Collecting those objects at exit would take a second.
    reopen_standard_streams()
    interrupter = Interrupter()
    try:
        try:
            with handling_stop_signals(interrupter):
                app(arguments, prog_name=name, obj=arguments)
        finally:
            end_result()
    except KeyboardInterrupt:
        sys.exit(interrupter.status)
    except SystemExit as ending:
        # typer gives every interruption the status of Ctrl-C.
        sys.exit(interrupter.status if ending.code == INTERRUPTED_STATUS else ending.code)
    except Exception as error:
        if interrupter.received:  # A library, as in the middle of an import, turned the interruption into an error.
            sys.exit(interrupter.status)
        if "--verbose" in arguments:
            import traceback

            traceback.print_exc()
        if isinstance(error, NeuronscopeError):
            for line in f"Error: {error}".split("\n"):
                say(line, "red")
            sys.exit(error.exit_status)
        say(f"Error: something that neuronscope did not expect ({describe(error)}). --verbose shows where.", "red")
        sys.exit(NeuronscopeError.exit_status)
