"""`neuron-profile run`."""

from typing import Annotated

import typer

from neuronscope.runtime.options import parse_options
from neuronscope.traces.units import parse_count, parse_seconds
from neuronscope.viewer.cli.flags import CompileFlags, Model, ModelFlags, TraceOutput, TrainingTokens, ViewFlags
from neuronscope.viewer.cli.inputs import device_files, model_files
from neuronscope.viewer.cli.messages import working
from neuronscope.viewer.cli.outputs import Outputs, command_line
from neuronscope.viewer.cli.requests import checked_request


def run(
    *,
    invocation: typer.Context,
    model: Model = None,
    model_flags: ModelFlags,
    compile_flags: CompileFlags,
    max_latency: Annotated[
        str | None, typer.Option(metavar="TIME", help="A target, such as 30ms, that the advice keeps within.")
    ] = None,
    tokens: TrainingTokens = None,
    output: TraceOutput = None,
    view_flags: ViewFlags,
) -> None:
    """Compile and execute a model, and say where its time goes."""
    max_latency_s = None if max_latency is None else parse_seconds("--max-latency", max_latency)
    request = checked_request(model, model_flags, compile_flags)
    training_tokens = None if tokens is None else parse_count("--tokens", tokens)
    reading = model_files(model) + device_files(compile_flags.get("instance"))
    outputs = Outputs.plan(output, view_flags, stem=request.reference.output_stem, reading=reading)
    with working() as progress:
        progress(f"Reading {model or 'the demo model'}")
        from neuronscope.profiler.analysis.training import check_counts_tokens
        from neuronscope.profiler.recording.chain_run import run_chain
        from neuronscope.profiler.recording.single_call import run_single_call
        from neuronscope.profiler.running.huge_batch import check_pipeline_batch
        from neuronscope.profiler.running.lazy_model import pipeline_chain
        from neuronscope.profiler.running.loading import prepare
        from neuronscope.traces.combine import combine

        command = command_line(invocation.obj)
        if request.batch:
            check_pipeline_batch(request, parse_options(compile_flags), progress)
        chain = pipeline_chain(request, progress)
        if chain:
            check_counts_tokens(chain.diffusion.model, chain.weights.workload, training_tokens)
            options = parse_options(compile_flags)
            trace = run_chain(chain, options, progress, command, advice=view_flags.advice, max_latency_s=max_latency_s)
        else:
            job = prepare(request, compile_flags, progress)
            check_counts_tokens(job.graph.name, job.graph.workload, training_tokens)
            call, _ = run_single_call(job, progress, advice=view_flags.advice, max_latency_s=max_latency_s)
            trace = combine([call.with_program(training_tokens=training_tokens)], [0], command)
    outputs.deliver(trace)
