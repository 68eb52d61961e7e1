"""`neuron-profile compile`."""

from typing import Annotated

import typer

from neuronscope.traces.units import format_bytes, plural
from neuronscope.viewer.cli.flags import CompileFlags, Model, ModelFlags
from neuronscope.viewer.cli.inputs import device_files, model_files
from neuronscope.viewer.cli.messages import say, working
from neuronscope.viewer.cli.outputs import check_outputs, output_path
from neuronscope.viewer.cli.requests import checked_request


def compile_model(
    *,
    model: Model = None,
    model_flags: ModelFlags,
    compile_flags: CompileFlags,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="PATH", help="The program. Default: named after the model.")
    ] = None,
) -> None:
    """Compile a model to a .nsprog, which runs without its Python code."""
    request = checked_request(model, model_flags, compile_flags)
    path = output_path(output, f"{request.reference.output_stem}.nsprog")
    check_outputs(path, reading=model_files(model) + device_files(compile_flags.get("instance")))
    with working() as progress:
        progress("Loading PyTorch")
        from neuronscope.profiler.running.fit import estimate_fitting
        from neuronscope.profiler.running.loading import prepare
        from neuronscope.runtime.frontends.stored.program_file import save_program
        from neuronscope.viewer.wording.labels import describe_unmodelled

        job = prepare(request, compile_flags, progress, must_be_quick=False)
        progress("Compiling")
        program, _ = estimate_fitting(job.captured.graph, job.options, job.recapture)
    save_program(job.captured, job.options, path)
    kernels = [kernel for stage in program.stages for kernel in stage.kernels]
    operators = [operator for kernel in kernels for operator in kernel]
    for note in program.graph.notes:
        say(str(note))
    unmodelled = {operator.node.op for operator in operators if not operator.work.modelled}
    if unmodelled:
        say(describe_unmodelled(sorted(unmodelled)), "yellow")
    if job.why_shape_only:
        say(f"Shape-only, because {job.why_shape_only}: the program can be timed, but computes nothing.")
    contents = f"{plural(len(operators), 'operator')} in {plural(len(kernels), 'kernel')} for {program.device.name}"
    say(f"Saved {path} ({format_bytes(path.stat().st_size)}): {contents}")
