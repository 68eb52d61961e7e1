"""`neuron-profile capture`."""

from pathlib import Path
from typing import Annotated

import typer

from neuronscope.runtime.frontends.models.reference import output_stem_of
from neuronscope.traces.errors import InputError, NeuronscopeError
from neuronscope.traces.files import replace_file
from neuronscope.traces.notes import Note
from neuronscope.viewer.cli.flags import CompileFlags, ShapeOnly, ViewFlags
from neuronscope.viewer.cli.inputs import device_files
from neuronscope.viewer.cli.messages import say, working
from neuronscope.viewer.cli.outputs import Outputs, command_line
from neuronscope.viewer.cli.requests import checked_options


def _files_by_name(words: list[str]) -> dict[str, Path]:
    if len(words) % 2:
        raise InputError("Inputs come in pairs of a name and a file, as in `input_ids ids.npy`.")
    return {name: Path(file) for name, file in zip(words[::2], words[1::2], strict=True)}


def capture(
    *,
    invocation: typer.Context,
    program: Annotated[Path, typer.Option("-n", "--neff", metavar="PATH", help="The .nsprog to run.")],
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME FILE.npy]...", help="Inputs, in place of the stored examples.")
    ] = None,
    session_file: Annotated[
        str | None,
        typer.Option("-s", "--session-file", "-o", metavar="PATH", help="The trace. Default: named after the program."),
    ] = None,
    num_exec: Annotated[int, typer.Option(min=1, max=1_000_000, metavar="N", help="Executions to record.")] = 1,
    save_output_npy: Annotated[
        bool, typer.Option("--save-output-npy", help="Write the outputs as output0.npy and so on.")
    ] = False,
    ignore_exec_errors: Annotated[
        bool, typer.Option("--ignore-exec-errors", help="Record the trace even if computing the outputs fails.")
    ] = False,
    shape_only: ShapeOnly = None,
    compile_flags: CompileFlags,
    view_flags: ViewFlags,
) -> None:
    """Run a compiled program, and record its trace."""
    input_files = _files_by_name(inputs or [])
    checked_options(compile_flags)
    reading = [program, *input_files.values(), *device_files(compile_flags.get("instance"))]
    outputs = Outputs.plan(session_file, view_flags, stem=output_stem_of(str(program)), reading=reading)
    if save_output_npy:
        outputs.check(Path("output0.npy"))
    with working() as progress:
        progress(f"Reading {program}")
        import numpy as np

        from neuronscope.profiler.recording.single_call import run_single_call
        from neuronscope.profiler.running.input_files import with_input_files
        from neuronscope.profiler.running.loading import open_program
        from neuronscope.runtime.executor.kernels import widen
        from neuronscope.traces.combine import combine

        job = open_program(program, compile_flags, shape_only=bool(shape_only))
        if job.captured.values is None and (input_files or save_output_npy):
            raise InputError(
                f"{program} runs shape-only, so it takes no inputs and gives no outputs. Compile it with weights."
            )
        job = with_input_files(job, input_files)
        try:
            trace, results = run_single_call(job, progress, advice=view_flags.advice)
        except NeuronscopeError as error:
            if not ignore_exec_errors:
                raise
            # Times follow from shapes alone. An error that is not the execution's comes again here.
            job = open_program(program, compile_flags, shape_only=True)
            trace, results = run_single_call(job, progress, advice=view_flags.advice)
            failure = Note.warning(f"the execution failed, so there are no outputs. {error}")
            trace = trace.with_program(notes=(*trace.manifest.programs[0].notes, failure))
    arrays = {Path(f"output{index}.npy"): tensor for index, tensor in enumerate(results)} if save_output_npy else {}
    outputs.check(*arrays)
    outputs.deliver(combine([trace], [0] * num_exec, command_line(invocation.obj)))
    for path, tensor in arrays.items():
        with replace_file(path) as file:
            np.save(file, widen(tensor).numpy())
        say(f"Saved {path}")
