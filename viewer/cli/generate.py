"""`neuron-profile generate`."""

from typing import Annotated, Any

import typer

from neuronscope.runtime.options import check_device, parse_options
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import parse_share
from neuronscope.viewer.cli.flags import CompileFlags, ModelFlags, TraceOutput, ViewFlags
from neuronscope.viewer.cli.inputs import device_files, model_files
from neuronscope.viewer.cli.messages import counting
from neuronscope.viewer.cli.outputs import Outputs, command_line
from neuronscope.viewer.cli.requests import checked_request

MAX_NEW_TOKENS = 100_000
MAX_GUESSES = 64
DEFAULT_SPECULATION_LENGTH = 4


def _size(help_text: str, *names: str, least: int = 1) -> Any:
    return typer.Option(*names, metavar="N", min=least, max=MAX_GUESSES, help=help_text)


def generate(
    *,
    invocation: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model that generates text: a Hugging Face id or folder.")
    ],
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_NEW_TOKENS, help="It also stops at the end-of-text token.")
    ] = 32,
    draft: Annotated[str | None, typer.Option(metavar="MODEL", help="Speculate with this smaller model.")] = None,
    speculation_length: Annotated[int | None, _size("Tokens that the draft guesses for each pass. Default: 4.")] = None,
    lookahead: Annotated[bool, typer.Option("--lookahead", help="Guess by Jacobi iteration, with no draft.")] = False,
    window: Annotated[int | None, _size("Positions guessed ahead. Default: 5.", "--lookahead-window")] = None,
    ngram: Annotated[
        int | None, _size("Length of the pooled n-grams. Default: 4.", "--lookahead-ngram", least=2)
    ] = None,
    guesses: Annotated[int | None, _size("N-grams checked in each pass. Default: 5.", "--lookahead-guesses")] = None,
    acceptance: Annotated[
        str | None, typer.Option(metavar="RATE", help="Run shape-only, and assume that this share of guesses holds.")
    ] = None,
    model_flags: ModelFlags,
    compile_flags: CompileFlags,
    output: TraceOutput = None,
    view_flags: ViewFlags,
) -> None:
    """Decode greedily through compiled programs, plainly or with speculation."""
    request = checked_request(model, model_flags, compile_flags)
    given_sizes = {"window": window, "ngram": ngram, "guesses": guesses}
    sizes = {name: size for name, size in given_sizes.items() if size is not None}
    if draft and lookahead:
        raise InputError("--draft and --lookahead are two ways to guess. Choose one.")
    if speculation_length and not draft:
        raise InputError("--speculation-length needs --draft MODEL.")
    if sizes and not lookahead:
        raise InputError("The --lookahead-… sizes need --lookahead.")
    if acceptance and not (draft or lookahead):
        raise InputError("--acceptance is about guesses. Add --draft MODEL or --lookahead.")
    if acceptance and request.shape_only is False:
        raise InputError("--acceptance is for shape-only runs, and real ones measure it. Leave one out.")
    if request.phase:
        raise InputError("generate runs both phases, and sizes the cache itself. Leave out --phase and --context.")
    options = parse_options(compile_flags)
    if options.microbatches > 1:
        raise InputError("generate takes whole batches. Leave out --microbatches.")
    rate = None if acceptance is None else parse_share("--acceptance", acceptance)
    reading = model_files(model) + model_files(draft) + device_files(compile_flags.get("instance"))
    outputs = Outputs.plan(output, view_flags, stem=request.reference.output_stem, reading=reading)
    check_device(options)
    with counting() as progress:
        progress("Loading PyTorch", 0, 0)
        from neuronscope.profiler.generation import generate, strategies
        from neuronscope.profiler.generation.plan import Plan

        plan = Plan(
            max_new_tokens=max_new_tokens,
            draft=draft,
            speculation_length=speculation_length or DEFAULT_SPECULATION_LENGTH,
            lookahead=strategies.Lookahead(**sizes) if lookahead else None,
            acceptance=rate,
        )
        trace = generate.generate(
            request, plan, options, progress, advice=view_flags.advice, command=command_line(invocation.obj)
        )
    outputs.deliver(trace)
