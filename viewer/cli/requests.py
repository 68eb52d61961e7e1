"""Check what the user typed before PyTorch, which takes seconds, is imported."""

from msgspec.structs import replace

from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.options import hardware_for, parse_options
from neuronscope.traces.settings.options import Options
from neuronscope.viewer.cli.flags import CompileFlags, ModelFlags


def checked_options(flags: CompileFlags) -> Options:
    """Parse the compiler's options, and check that their instance exists."""
    options = parse_options(flags)
    hardware_for(replace(options, lnc=None))  # A stored program may bring its own instance.
    return options


def checked_request(model: str | None, model_flags: ModelFlags, compile_flags: CompileFlags) -> Request:
    """Check all the options, and return the request for the model."""
    checked_options(compile_flags)
    return Request(model=model, **model_flags)
