"""`neuron-profile`."""

from typing import Annotated

import typer

from neuronscope.viewer.cli import (
    cache,
    capture,
    compile,
    debug,
    diff,
    generate,
    inspect,
    ls,
    plan,
    run,
    sweep,
    validate,
    view,
)
from neuronscope.viewer.cli.flags import Verbose, with_flag_groups
from neuronscope.viewer.cli.runner import make_app, run_command

app = make_app()
app.command("run")(with_flag_groups(run.run, loads_models=True))
app.command("compile")(with_flag_groups(compile.compile_model, loads_models=True))
app.command("capture")(with_flag_groups(capture.capture))
app.command("inspect", context_settings={"allow_interspersed_args": False})(with_flag_groups(inspect.inspect))
app.command("view")(with_flag_groups(view.view))
app.command("diff")(with_flag_groups(diff.diff))
app.command("sweep")(with_flag_groups(sweep.sweep, loads_models=True))
app.command("plan")(with_flag_groups(plan.plan, loads_models=True))
app.command("generate")(with_flag_groups(generate.generate, loads_models=True))
app.command("debug")(with_flag_groups(debug.debug, loads_models=True))
app.command("validate")(with_flag_groups(validate.validate, loads_models=True))
app.command("ls")(with_flag_groups(ls.ls))
app.command("cache")(with_flag_groups(cache.cache))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"neuron-profile (neuronscope) {version('neuronscope')}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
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
    run_command(app, "neuron-profile", arguments)
