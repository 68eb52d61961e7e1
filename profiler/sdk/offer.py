"""Offer `torch_neuronx` to one script. Nothing is installed, and a real package of that name is left alone."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from multiprocessing import spawn
from types import ModuleType
from typing import Any

import torch

from neuronscope.profiler.sdk import placement, tracing, weights
from neuronscope.profiler.sdk.compile_backend import offering_backends
from neuronscope.profiler.sdk.process import Process, as_current, current_process
from neuronscope.profiler.sdk.traced_module import load_onto_cores, traced_modules_in
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.settings.options import Options

PACKAGE = "torch_neuronx"
_PLACEMENT = (
    placement.set_neuron_cores,
    placement.set_multicore,
    placement.neuron_cores_context,
    placement.multicore_context,
)
_AT_THE_TOP = (
    tracing.trace,
    tracing.analyze,
    tracing.bucket_model_trace,
    tracing.BucketModelConfig,
    tracing.PartitionerConfig,
    weights.replace_weights,
    placement.dynamic_batch,
    placement.DataParallel,
    placement.move_trace_to_device,
    placement.lazy_load,
    placement.async_load,
    *_PLACEMENT,
)
_CONTENTS: dict[str, Sequence[Any]] = {
    PACKAGE: _AT_THE_TOP,
    # Earlier releases of the SDK had placement here.
    f"{PACKAGE}.experimental": _PLACEMENT,
    f"{PACKAGE}.experimental.placement": _PLACEMENT,
}
_IN_PLACE_OF_XLA = (
    "Leave the model on the CPU: `inspect` times plain PyTorch, training loops too, as it would run on the device. "
    "For inference, torch_neuronx.trace and torch.compile(model, backend='neuron') work as well."
)
_IN_PLACE_OF_A_SERVER = "Use `neuron-profile generate` or `neuron-profile plan` on the model."
_IN_PLACE_OF_NKI = "Write the kernel as a PyTorch operator, and declare its cost with neuronscope.register_cost."
_ABSENT_DEVICE = re.compile(r"device string: neuron|support for xla devices|from the 'XLA' backend")
_REMEDIES = {
    "torch_xla": _IN_PLACE_OF_XLA,
    "torch_neuron": "That is the SDK for Inf1. Use torch_neuronx.trace, and give `inspect` --instance inf1.xlarge.",
    "neuronx_distributed": "Leave the model whole, and give `inspect` or `run` the degrees, such as --tp 8.",
    "neuronx_distributed_inference": _IN_PLACE_OF_A_SERVER,
    "transformers_neuronx": _IN_PLACE_OF_A_SERVER,
    "tensorflow_neuronx": "Save the model, and give `neuron-profile run` its .keras file or SavedModel.",
    "neuronxcc": _IN_PLACE_OF_NKI,
    "nki": _IN_PLACE_OF_NKI,
}
"""These packages of AWS's are not offered. Importing one fails as it would without `inspect`, and says what to use."""


class AbsentPackageError(NeuronscopeError, ModuleNotFoundError):
    """A package that is not emulated."""


class AbsentModuleError(NeuronscopeError, ImportError):
    """A part of the offered package that is not emulated. Python would hide the message of a `ModuleNotFoundError`."""


class AbsentNameError(NeuronscopeError, AttributeError):
    """A name in the offered package that is not emulated."""


def _describe_absent(name: str) -> str:
    if "profil" in name:
        remedy = "`neuron-profile inspect` is already profiling the script, so remove it."
    else:
        remedy = f"Use what is: {', '.join(item.__name__ for item in _AT_THE_TOP)}."
    return f"{name} is not emulated. {remedy}"


def _absent_attribute(module: str, name: str) -> Any:
    raise AbsentNameError(_describe_absent(f"{module}.{name}"))


def _is_importing() -> bool:
    """Tell an import from `importlib.util.find_spec`, with which libraries only ask whether a package is there."""
    # The frames are this function, the finder, the search of `sys.meta_path`, and whatever began that search.
    return sys._getframe(3).f_globals.get("__name__") != "importlib.util"


class _Finder(MetaPathFinder, Loader):
    """It comes last on `sys.meta_path`, so it is asked only for what is not installed."""

    def __init__(self) -> None:
        self.made: list[str] = []

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent = fullname.rpartition(".")[0]
        if fullname == PACKAGE or (parent in self.made and fullname in _CONTENTS):
            return ModuleSpec(fullname, self, is_package=True)
        if parent in self.made and _is_importing():
            raise AbsentModuleError(_describe_absent(fullname), name=fullname)
        if fullname in _REMEDIES and _is_importing():
            raise AbsentPackageError(f"{fullname} is not emulated. {_REMEDIES[fullname]}", name=fullname)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        self.made.append(name)
        contents = {item.__name__: item for item in _CONTENTS[name]}
        vars(module).update(
            contents, __all__=list(contents), __version__="2.0+emulated", __getattr__=partial(_absent_attribute, name)
        )
        for inner in _CONTENTS:
            if inner.rpartition(".")[0] == name:
                __import__(inner)


@contextmanager
def _placing_what_is_loaded() -> Iterator[None]:
    """On AWS, `torch.jit.load` puts a module's programs on their cores."""
    original: Any = torch.jit.load

    @wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        try:
            module = original(*args, **kwargs)
        except RuntimeError as error:
            if "torch.classes.neuron." in str(error):
                error.add_note("AWS's compiler made this file. Run the script that traces it under `inspect` first.")
            raise
        for traced in traced_modules_in(module):
            load_onto_cores(traced)
        return module

    torch.jit.load = load
    try:
        yield
    finally:
        torch.jit.load = original


@contextmanager
def offering_sdk(process: Process) -> Iterator[None]:
    """Enter this with the script's own `sys.path`, on which a real package may lie."""
    is_installed = find_spec(PACKAGE) is not None
    package = nullcontext() if is_installed else _offering_package()
    with as_current(process), offering_backends(with_aws_names=not is_installed), package:
        yield


class _OfferToChild:
    """Unpickling this offers the SDK in the process that does so, for as long as it lives."""

    def __init__(self, process: Process) -> None:
        self._settings = process.options, process.given

    def __reduce__(self) -> tuple[Any, ...]:
        return _offer_for_good, self._settings


_lasting = ExitStack()


def _offer_for_good(options: Options, given: tuple[str, ...]) -> None:
    _lasting.enter_context(offering_sdk(Process(options=options, given=given, say=partial(print, file=sys.stderr))))


@contextmanager
def _offering_to_children() -> Iterator[None]:
    """A worker that `multiprocessing` spawns imports the script again. It first unpickles these data."""
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        process = current_process()
        is_needed = process is not None and (process.uses_sdk or PACKAGE in sys.modules)
        return original(name) | ({"neuronscope": _OfferToChild(process)} if process and is_needed else {})

    spawn.get_preparation_data = get_preparation_data
    try:
        yield
    finally:
        spawn.get_preparation_data = original


@contextmanager
def _offering_package() -> Iterator[None]:
    finder = _Finder()
    sys.meta_path.append(finder)
    try:
        with _placing_what_is_loaded(), _offering_to_children():
            yield
    except RuntimeError as error:
        if _ABSENT_DEVICE.search(str(error)):
            error.add_note(f"The devices 'neuron' and 'xla' are not emulated. {_IN_PLACE_OF_XLA}")
        raise
    finally:
        sys.meta_path.remove(finder)
        for name in finder.made:
            sys.modules.pop(name, None)
