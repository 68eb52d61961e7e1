"""`file.py:name`: a function that returns a model and its example inputs."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.frontends.models.frameworks import as_pytorch
from neuronscope.runtime.frontends.models.request import Built, Request, Unrounded
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.call import owner_of, split_example
from neuronscope.runtime.frontends.pytorch.weightless import without_weights
from neuronscope.traces.errors import InputError, NeuronscopeError, describe, unknown_name
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.workload import Workload


def _failure(what: str, filename: str, error: BaseException) -> InputError:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    where = f" at line {lines[-1]}" if lines else ""
    if isinstance(error, NeuronscopeError):
        return InputError(f"{what} failed{where}. {error}")
    return InputError(f"{what} failed{where}: {describe(error)}. Mend that; --verbose shows the traceback.")


def import_function(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path before the colon in MODEL.")
    filename = str(path.resolve())
    spec = importlib.util.spec_from_file_location(f"_model_{path.stem}", filename)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, its neighbours can be imported.
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise _failure(f"Importing {path}", filename, error) from error
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, item in vars(module).items() if inspect.isfunction(item) and item.__module__ == spec.name]
        if not name or not names:
            example = f"{path}:{names[0] if names else 'NAME'}"
            raise InputError(f"Name a function in {path} that returns (model, example_inputs), as in {example}.")
        raise unknown_name(f"function in {path}:", name, names)
    return function  # type: ignore[no-any-return]


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    owner = owner_of(model)
    named = () if owner is None else (*owner.named_parameters(), *owner.named_buffers())
    return {name: tensor.detach() for name, tensor in named if not torch.nn.parameter.is_lazy(tensor)}


def in_dtype(model: Any, example: Any, dtype: str | None) -> tuple[Any, Any, Unrounded | None]:
    if dtype is None:
        return model, example, None
    live: trees.Live = {}
    tensors, tree = trees.flatten(example, live)
    unrounded = Unrounded(partial(dict, weights_of(model)), tensors)
    cast = (tensor.to(TORCH_DTYPES[dtype]) if tensor.is_floating_point() else tensor for tensor in tensors)
    if (owner := owner_of(model)) is not None:
        owner.to(TORCH_DTYPES[dtype])
    return model, trees.rebuild(tree, cast, live), unrounded


class FactorySource:
    def __init__(self, name: str, function: Callable[..., Any], request: Request) -> None:
        self.name, self._function, self.request = name, function, request
        request.refuse("that needs a Hugging Face model, and here the function makes the inputs", "phase", "prompt")
        parameters = inspect.signature(function).parameters
        takes_any = any(item.kind == item.VAR_KEYWORD for item in parameters.values())
        self.takes_batch = "batch" in parameters
        sizes = {size: getattr(request, size) for size in ("batch", "seq") if getattr(request, size) is not None}
        self._sizes = {size: value for size, value in sizes.items() if takes_any or size in parameters}
        self._notes = tuple(
            Note(f"--{size} has no effect, because {name} takes no argument named {size}.")
            for size in sizes
            if size not in self._sizes
        )
        # A function that needs a size gets the same default as any other model.
        for size, default in ("batch", 1), ("seq", 128):
            if size in parameters:
                own = parameters[size].default
                self._sizes.setdefault(size, default if own is inspect.Parameter.empty else own)

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        sizes = self._sizes | ({"batch": batch} if batch else {})
        with without_weights() if shape_only else nullcontext():
            torch.manual_seed(0)
            try:
                made = self._function(**sizes)
            except (Exception, SystemExit) as error:
                raise _failure(self.name, inspect.getsourcefile(self._function) or "", error) from error
            if not (isinstance(made, tuple | list) and len(made) == 2 and callable(made[0])):
                raise InputError(
                    f"{self.name} must return (model, example_inputs), but it returned a {type(made).__name__}."
                )
            model, example, notes = as_pytorch(*made)
            model, example, unrounded = in_dtype(model, example, self.request.dtype)
        if isinstance(model, torch.nn.Module):
            model.eval()
        args, kwargs = split_example(example)
        batch = sizes.get("batch")
        workload = Workload(batch=batch, seq=sizes.get("seq")) if isinstance(batch, int) else None
        return Built(
            model=model, args=args, kwargs=kwargs, workload=workload, notes=(*self._notes, *notes), unrounded=unrounded
        )
