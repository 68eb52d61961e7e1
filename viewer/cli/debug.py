"""`neuron-profile debug`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from neuronscope.traces.errors import InputError
from neuronscope.traces.files import replace_file
from neuronscope.traces.units import parse_share, plural
from neuronscope.viewer.cli.flags import CompileFlags, Model, ModelFlags, TraceOutput, ViewFlags
from neuronscope.viewer.cli.messages import say, working
from neuronscope.viewer.cli.outputs import Outputs, check_outputs, command_line
from neuronscope.viewer.cli.requests import checked_request


def debug(
    *,
    invocation: typer.Context,
    model: Model = None,
    tolerance: Annotated[
        str | None, typer.Option(metavar="ERROR", help="Exit 1 above this relative error, such as 0.01 or 1%.")
    ] = None,
    dump: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Save the results of these modules or operators. It may be repeated."),
    ] = None,
    dump_file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The safetensors file. Default: named after the model.")
    ] = None,
    model_flags: ModelFlags,
    compile_flags: CompileFlags,
    output: TraceOutput = None,
    view_flags: ViewFlags,
) -> None:
    """Find the cause of a NaN or of drift, and what the device cannot run."""
    request = checked_request(model, model_flags, compile_flags)
    limit = None if tolerance is None else parse_share("--tolerance", tolerance, math.inf)
    reference = request.reference
    outputs = Outputs.plan(output, view_flags, stem=f"{reference.output_stem}-debug", reading=reference.path)
    patterns = " ".join(dump or ()).strip()
    if not patterns and (dump or dump_file):
        raise InputError("Say what to save, as in --dump 'layer.0.*'.")
    if patterns and dump_file is None:
        dump_file = Path(f"{reference.output_stem}-dump.safetensors")
    check_outputs(outputs.trace, outputs.html, view_flags.chrome, dump_file, reading=reference.path)
    with working() as progress:
        progress("Loading PyTorch")
        import safetensors.torch

        from neuronscope.profiler.debugging.inquiry import investigate
        from neuronscope.profiler.running.loading import prepare

        job = prepare(request, compile_flags, progress, must_be_quick=False, for_reference=True)
        command = command_line(invocation.obj)
        trace, tensors = investigate(
            job, progress, tolerance=limit, dump=patterns, advice=view_flags.advice, command=command
        )
    outputs.deliver(trace)
    if dump_file:
        with replace_file(dump_file) as file:
            file.write(safetensors.torch.save(tensors))
        say(f"Saved {plural(len(tensors), 'tensor')} in {dump_file}")
    if trace.manifest.debugging and trace.manifest.debugging.passed is False:
        raise typer.Exit(1)
