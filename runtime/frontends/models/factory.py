"""Load `file.py:name`, a function that returns a model and its example inputs."""

import importlib.machinery
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.frontends.models.frameworks import as_pytorch
from neuronscope.runtime.frontends.models.request import DEFAULT_TOKENS, Built, Request, Unrounded
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.call import owner_of, split_example
from neuronscope.runtime.frontends.pytorch.weightless import without_weights
from neuronscope.traces.errors import InputError, NeuronscopeError, describe, unknown_name
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.workload import Workload

_DEFAULT_SIZES = {"batch": 1, "seq": DEFAULT_TOKENS}


def _failure(what: str, filename: str, error: BaseException) -> InputError:
    """Describe an error in the user's code, with the last line of their file that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    where = f" at line {lines[-1]}" if lines else ""
    if isinstance(error, SystemExit):
        return InputError(
            f"{what} called sys.exit({error.code!r}){where}, so there is no model. Remove that call, or put it under "
            '`if __name__ == "__main__":`.'
        )
    if isinstance(error, NeuronscopeError):
        return InputError(f"{what} failed{where}. {error}")
    return InputError(f"{what} failed{where}: {describe(error)}. Mend that; --verbose shows the traceback.")


def _import_file(path: Path) -> ModuleType:
    filename = str(path.resolve())
    # With an explicit loader, the file's suffix may be in any letter case.
    loader = importlib.machinery.SourceFileLoader(f"_model_{path.stem}", filename)
    spec = importlib.util.spec_from_file_location(loader.name, filename, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(path.resolve().parent))  # Like a script, the file can import its neighbours.
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise _failure(f"Importing {path}", filename, error) from error
    return module


def import_function(path: Path, name: str) -> Callable[..., Any]:
    """Run a Python file, and return its function of this name."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path before the colon in MODEL.")
    module = _import_file(path)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if callable(function):
        return function
    defined = [
        key for key, item in vars(module).items() if inspect.isfunction(item) and item.__module__ == module.__name__
    ]
    if name and defined:
        raise unknown_name(f"function in {path}:", name, defined)
    example = defined[0] if defined else "NAME"
    raise InputError(f"Name a function in {path} that returns (model, example_inputs), as in {path}:{example}.")


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    """Return a model's parameters and buffers by name. A plain function has none."""
    owner = owner_of(model)
    if owner is None:
        return {}
    named = [*owner.named_parameters(), *owner.named_buffers()]
    return {name: tensor.detach() for name, tensor in named if not torch.nn.parameter.is_lazy(tensor)}


def in_dtype(model: Any, example: Any, dtype: str | None) -> tuple[Any, Any, Unrounded | None]:
    """Cast a model in place, and its example inputs. Return both, with the values that they had before."""
    if dtype is None:
        return model, example, None
    live: trees.Live = {}
    tensors, tree = trees.flatten(example, live)
    weights = weights_of(model)
    unrounded = Unrounded(weights.copy, tensors)
    cast = (tensor.to(TORCH_DTYPES[dtype]) if tensor.is_floating_point() else tensor for tensor in tensors)
    owner = owner_of(model)
    if owner is not None:
        owner.to(TORCH_DTYPES[dtype])
    return model, trees.rebuild(tree, cast, live), unrounded


class FactorySource:
    """The loader of a function that returns a model and its example inputs."""

    def __init__(self, name: str, function: Callable[..., Any], request: Request) -> None:
        self.name = name
        self.request = request
        self._function = function
        request.check_not_given(
            "phase", "prompt", reason="that needs a Hugging Face model, and here the function makes the inputs"
        )
        parameters = inspect.signature(function).parameters
        takes_any = any(item.kind == item.VAR_KEYWORD for item in parameters.values())
        self.takes_batch = "batch" in parameters
        self._sizes: dict[str, Any] = {}
        self._notes: list[Note] = []
        for size, usual_default in _DEFAULT_SIZES.items():
            given = getattr(request, size)
            if given is not None and (takes_any or size in parameters):
                self._sizes[size] = given
            elif given is not None:
                self._notes.append(Note(f"--{size} has no effect, because {name} takes no argument named {size}."))
            elif size in parameters:
                # A function that needs a size gets the same default as any other model.
                own_default = parameters[size].default
                self._sizes[size] = usual_default if own_default is inspect.Parameter.empty else own_default

    def check_has_weights(self) -> None:
        """The function makes its own weights."""

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        sizes = dict(self._sizes)
        if batch:
            sizes["batch"] = batch
        with without_weights() if shape_only else nullcontext():
            model, example = self._call_function(sizes)
            model, example, notes = as_pytorch(model, example)
            model, example, unrounded = in_dtype(model, example, self.request.dtype)
        if isinstance(model, torch.nn.Module):
            model.eval()
        args, kwargs = split_example(example)
        batch = sizes.get("batch")
        workload = Workload(batch=batch, seq=sizes.get("seq")) if isinstance(batch, int) else None
        return Built(
            model=model, args=args, kwargs=kwargs, workload=workload, notes=(*self._notes, *notes), unrounded=unrounded
        )

    def _call_function(self, sizes: dict[str, Any]) -> tuple[Any, Any]:
        torch.manual_seed(0)
        try:
            made = self._function(**sizes)
        except (Exception, SystemExit) as error:
            raise _failure(self.name, inspect.getsourcefile(self._function) or "", error) from error
        if not (isinstance(made, tuple | list) and len(made) == 2 and callable(made[0])):
            raise InputError(
                f"{self.name} must return (model, example_inputs), but it returned a {type(made).__name__}."
            )
        return made[0], made[1]
