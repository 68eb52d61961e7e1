"""`neuron-profile debug`."""

import math
from typing import Annotated

import typer

from neuronscope.runtime.frontends.models.folder_files import DUMP_SUFFIX
from neuronscope.traces.errors import InputError
from neuronscope.traces.files import replace_file
from neuronscope.traces.units import parse_share, plural
from neuronscope.viewer.cli.flags import CompileFlags, Model, ModelFlags, TraceOutput, ViewFlags
from neuronscope.viewer.cli.inputs import device_files, model_files
from neuronscope.viewer.cli.messages import say, working
from neuronscope.viewer.cli.outputs import Outputs, command_line, output_path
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
        str | None, typer.Option(metavar="PATH", help="The safetensors file. Default: named after the model.")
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
    reading = model_files(model) + device_files(compile_flags.get("instance"))
    outputs = Outputs.plan(output, view_flags, stem=f"{reference.output_stem}-debug", reading=reading)
    patterns = " ".join(dump or ()).strip()
    if not patterns and (dump or dump_file):
        raise InputError("Say what to save, as in --dump 'layer.0.*'.")
    dump_path = output_path(dump_file, reference.output_stem + DUMP_SUFFIX) if patterns else None
    outputs.check(dump_path)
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
    if dump_path:
        with replace_file(dump_path) as file:
            file.write(safetensors.torch.save(tensors))
        say(f"Saved {plural(len(tensors), 'tensor')} in {dump_path}")
    if trace.manifest.debugging and trace.manifest.debugging.passed is False:
        raise typer.Exit(1)
