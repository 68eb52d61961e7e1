"""Check what the user typed before PyTorch, which takes seconds, is imported."""

from dataclasses import asdict

from neuronscope.runtime.hardware.catalog import find_device
from neuronscope.runtime.models.request import Request
from neuronscope.runtime.options import Options
from neuronscope.viewer.cli.flags import CompileFlags, ModelFlags


def checked_options(flags: CompileFlags) -> Options:
    options = Options().updated(asdict(flags))
    find_device(options.instance)
    return options


def checked_request(model: str | None, model_flags: ModelFlags, compile_flags: CompileFlags) -> Request:
    checked_options(compile_flags)
    return Request(model=model, **asdict(model_flags))
