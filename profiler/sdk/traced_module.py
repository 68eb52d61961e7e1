"""The TorchScript module that `trace` returns. Its `forward` hands the tensors of a call to the loaded program."""

import keyword
import warnings
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch

from neuronscope.profiler.sdk.loaded import BY_SHAPE, OPERATOR, LoadedModel, loaded_model
from neuronscope.profiler.sdk.stored import Description, Settings, encode_description
from neuronscope.runtime.executor.arguments import decode_scalar
from neuronscope.runtime.ir.graph import Tree
from neuronscope.traces.errors import InputError

_PLAIN_VALUES = (bool, int, float, str, type(None))


def make_traced_module(
    description: Description,
    weights: list[torch.Tensor],
    states: list[torch.nn.Parameter],
    arguments: Tree,
    result: Tree,
    kernel: Any = None,
    kernel_arguments: Sequence[Any] = (),
) -> Any:
    """Return the module.

    `states` are some of `weights`. They are the module's parameters, so that a script can fill a
    decoder's cache. `kernel` is a scripted function that pads a call's tensors and chooses their bucket.
    """
    # TorchScript keeps methods by class, and each module needs a `forward` of its own.
    holder = type("NeuronModule", (torch.nn.Module,), {"__annotations__": {"neuron_weights": list[torch.Tensor]}})()
    holder.neuron_description = encode_description(description)
    holder.neuron_weights = weights
    holder.states = torch.nn.ParameterList(states)
    holder.neuron_settings = Settings().as_text()
    choice = [f"bucket = {BY_SHAPE}"]
    if kernel is not None:
        holder.bucket_kernel = kernel
        for position, value in enumerate(kernel_arguments):
            setattr(holder, f"bucket_argument_{position}", value)
        extra = "".join(f", self.bucket_argument_{position}" for position in range(len(kernel_arguments)))
        choice = [f"tensors, chosen = self.bucket_kernel(tensors{extra})", "bucket = int(chosen)"]
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated TorchScript, which AWS's SDK builds on.
        module = torch.jit.script(holder.eval())
        module.define(_source(arguments, result, choice))
    return module


def _source(arguments: Tree, result: Tree, choice: list[str]) -> str:
    parameters = ["self"]
    checks: list[str] = []
    tensors: list[str] = []
    for position, (key, child) in enumerate(zip(arguments.keys, arguments.children, strict=True)):
        name = str(key)
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name in ("self", "torch"):
            name = f"argument_{position}"
        parameters.append(f"{name}: {_type_of(child, name)}")
        _take_apart(child, name, tensors, checks)
    call = f"torch.ops.neuronscope_sdk.{OPERATOR}"
    lines = [
        f"def forward({', '.join(parameters)}):",
        *checks,
        f"return self.run_on_neuron([{', '.join(tensors)}])",
    ]
    runner = [
        "def run_on_neuron(self, tensors: List[Tensor]):",
        *choice,
        f"outputs = {call}(self.neuron_description, self.neuron_weights, self.neuron_settings, bucket, tensors)",
        f"return {_put_together(result, count())}",
    ]
    return "\n    ".join(runner) + "\n" + "\n    ".join(lines) + "\n"


def _holds_only_tensors(tree: Tree) -> bool:
    return all(child.kind == "tensor" for child in tree.children)


def _type_of(tree: Tree, path: str) -> str:
    if tree.kind == "tensor":
        return "Tensor"
    if tree.kind == "value" and isinstance(tree.value, _PLAIN_VALUES):
        return type(tree.value).__name__
    if tree.kind == "list" and _holds_only_tensors(tree):
        return "List[Tensor]"
    if tree.kind in ("tuple", "list"):
        return f"Tuple[{', '.join(_type_of(child, path) for child in tree.children) or '()'}]"
    if tree.kind == "dict" and _holds_only_tensors(tree) and all(isinstance(key, str) for key in tree.keys):
        return "Dict[str, Tensor]"
    raise InputError(
        f"A traced model takes tensors, and tuples, lists or dictionaries of them, but '{path}' is something else. "
        "Wrap the model in a module that takes only tensors."
    )


def _take_apart(tree: Tree, expression: str, tensors: list[str], checks: list[str]) -> None:
    """Add an expression for each tensor of an argument, and a statement that checks each of its other parts."""
    if tree.kind == "tensor":
        tensors.append(expression)
    elif tree.kind == "value" and tree.value is not None:
        message = f"The model was traced with {expression} as {tree.value!r}. Trace it again for another value."
        checks.append(f"assert {expression} == {tree.value!r}, {message!r}")
    elif tree.kind != "value":
        message = f"The model was traced with {len(tree.children)} items in {expression}. Trace it again for this call."
        checks.append(f"assert len({expression}) == {len(tree.children)}, {message!r}")
        keys = tree.keys if tree.kind == "dict" else range(len(tree.children))
        for key, child in zip(keys, tree.children, strict=True):
            _take_apart(child, f"{expression}[{key!r}]", tensors, checks)


def _put_together(tree: Tree, positions: Iterator[int]) -> str:
    """Return an expression for the result. As on AWS, an object or a model's output class becomes a dictionary."""
    if tree.kind == "tensor":
        return f"outputs[{next(positions)}]"
    if tree.kind in ("value", "opaque"):
        value = decode_scalar(tree.value) if tree.kind == "value" else None
        return repr(value) if isinstance(tree.value, _PLAIN_VALUES) else "None"
    items = [_put_together(child, positions) for child in tree.children]
    item_type = "Tensor" if _holds_only_tensors(tree) else "Any"
    if tree.kind == "tuple":
        return f"({''.join(f'{item}, ' for item in items)})"
    if tree.kind == "list":
        return f"torch.jit.annotate(List[{item_type}], [{', '.join(items)}])"
    pairs = ", ".join(f"{str(key)!r}: {item}" for key, item in zip(tree.keys, items, strict=True))
    return f"torch.jit.annotate(Dict[str, {item_type}], {{{pairs}}})"


def traced_modules_in(module: Any) -> list[Any]:
    """Return the module if `trace` made it, and any such modules inside it."""
    modules = module.modules() if isinstance(module, torch.nn.Module) else ()
    return [item for item in modules if hasattr(item, "neuron_description")]


def require_traced(module: Any, function: str) -> list[Any]:
    found = traced_modules_in(module)
    if not found:
        raise InputError(
            f"torch_neuronx.{function} takes a traced model, and this {type(module).__name__} holds none. "
            "Pass what torch_neuronx.trace or torch.jit.load returned."
        )
    return found


def model_of(traced: Any) -> LoadedModel:
    return loaded_model(traced.neuron_description, traced.neuron_weights)


def load_onto_cores(traced: Any) -> None:
    """Give a module its cores now, so that modules take them in the order in which they were loaded."""
    model_of(traced).cores(Settings.from_text(traced.neuron_settings))
