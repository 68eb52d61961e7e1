"""`neuron-profile`."""

import gc
import io
import os
import sys
from typing import Annotated

import typer

from neuronscope.traces.errors import NeuronscopeError, describe
from neuronscope.viewer.cli import capture, compile, diff, inspect, ls, run, validate, view
from neuronscope.viewer.cli.flags import Verbose, with_flag_groups
from neuronscope.viewer.cli.messages import say

INTERRUPTED_STATUS = 130
COLLECT_AFTER_OBJECTS = 200_000
"""Importing PyTorch and building graphs make millions of objects that stay, which the default would keep scanning."""

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(with_flag_groups(run.run))
app.command("compile")(with_flag_groups(compile.compile_model))
app.command("capture")(with_flag_groups(capture.capture))
app.command("inspect", context_settings={"allow_interspersed_args": False})(with_flag_groups(inspect.inspect))
app.command("view")(with_flag_groups(view.view))
app.command("diff")(with_flag_groups(diff.diff))
app.command("validate")(with_flag_groups(validate.validate))
app.command("ls")(with_flag_groups(ls.ls))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"neuron-profile (neuronscope) {version('neuronscope')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", "-v", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Estimate how a model will run on AWS Inferentia and Trainium, on emulated NeuronCores.

    This is neuronscope's command, not AWS's tool of the same name.
    """


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        app(arguments, prog_name="neuron-profile", obj=arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The reader, such as `head`, has had enough.
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)
    except Exception as error:
        if "--verbose" in arguments:
            import traceback

            traceback.print_exc()
        if isinstance(error, NeuronscopeError):
            say(f"Error: {error}", "red")
            sys.exit(error.exit_status)
        say(f"Error: something that neuronscope did not expect ({describe(error)}). --verbose shows where.", "red")
        sys.exit(NeuronscopeError.exit_status)
