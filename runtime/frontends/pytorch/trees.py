"""Take nested Python values apart into tensors and a `Tree`, and put them together again."""

import dataclasses
import enum
import hashlib
import types
from collections import namedtuple
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from neuronscope.runtime.executor.arguments import SCALAR_TYPES, decode_scalar, encode_scalar
from neuronscope.runtime.ir.graph import Tree

_NEVER_OPENED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.nn.Module)
_ARRAY = "numpy.ndarray"
_NUMBER = "numpy.generic"
_ARRAY_DTYPES = tuple(
    map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))
)

Live = dict[str, Any]
"""A tree holds only names for classes, keys and opaque objects, and this maps the names back to the objects.

A program that was read from a file has none of them.
"""


class Record(dict[Any, Any]):
    """A stand-in for an output class whose code is absent. Its fields can be read by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


class _Container(NamedTuple):
    """The contents of a value that holds other values. A list or a plain tuple has no keys."""

    kind: Literal["tuple", "list", "dict", "object"]
    keys: list[Any]
    items: list[Any]


def flatten(value: Any, live: Live, *, arrays_as_tensors: bool = False) -> tuple[list[torch.Tensor], Tree]:
    """Return the tensors in a value and the structure around them, and add what `rebuild` will need to `live`.

    With `arrays_as_tensors`, NumPy's arrays and numbers count as tensors too, so that a stored program can return them.
    """
    tensors: list[torch.Tensor] = []
    tree = _flatten(value, tensors, live, frozenset(), arrays_as_tensors)
    return tensors, tree


def _flatten(
    value: Any, tensors: list[torch.Tensor], live: Live, enclosing_ids: frozenset[int], arrays_as_tensors: bool
) -> Tree:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return Tree("tensor")
    if (
        arrays_as_tensors
        and (type(value) is np.ndarray or isinstance(value, np.generic))
        and value.dtype in _ARRAY_DTYPES
    ):
        tensors.append(torch.from_numpy(np.array(value)))
        return Tree("tensor", type_name=_ARRAY if isinstance(value, np.ndarray) else _NUMBER)
    if type(value) in SCALAR_TYPES:
        return Tree("value", value=encode_scalar(value))
    contains_itself = id(value) in enclosing_ids
    container = None if contains_itself else _open(value)
    if container is None:
        name = hashlib.sha256(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else repr(value)
        live[name] = value
        return Tree("opaque", value=name)
    cls = type(value)
    type_name = "" if cls in (tuple, list, dict) else f"{cls.__module__}.{cls.__qualname__}"
    live[type_name] = cls
    for key in container.keys:
        live[repr(key)] = key
    children = tuple(
        _flatten(item, tensors, live, enclosing_ids | {id(value)}, arrays_as_tensors) for item in container.items
    )
    stored_keys = tuple(key if type(key) in (str, int) else repr(key) for key in container.keys)
    return Tree(container.kind, children, stored_keys, type_name=type_name)


def _open(value: Any) -> _Container | None:
    """Return what a value holds, or None if it is to be treated as opaque."""
    if isinstance(value, tuple):
        return _Container("tuple", list(getattr(value, "_fields", ())), list(value))
    if isinstance(value, list):
        return _Container("list", [], value)
    if isinstance(value, dict):
        return _Container("dict", list(value), list(value.values()))
    if isinstance(value, _NEVER_OPENED):
        return None
    if hasattr(value, "__dict__"):
        return _Container("object", list(vars(value)), list(vars(value).values()))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return _Container("object", names, [getattr(value, name) for name in names])
    return None


def rebuild(tree: Tree, tensors: Iterator[Any], live: Mapping[str, Any]) -> Any:
    """Put a flattened value together again around `tensors`. A class that `live` lacks gets a stand-in."""
    match tree.kind:
        case "tensor":
            return _as_returned(next(tensors), tree.type_name)
        case "value":
            return decode_scalar(tree.value)
        case "opaque":
            return live.get(str(tree.value), tree.value)
    items = [rebuild(child, tensors, live) for child in tree.children]
    cls = live.get(tree.type_name) if tree.type_name else None
    if tree.kind == "list":
        return list(items) if cls is None else cls(items)
    if tree.kind == "tuple":
        return _rebuild_tuple(tree, cls, items)
    return _rebuild_dict_or_object(tree, cls, items, live)


def _as_returned(tensor: Any, type_name: str) -> Any:
    """Turn a tensor back into the NumPy array or number that the model returned, if it was one."""
    if not type_name or tensor.is_meta:
        return tensor
    return tensor.numpy() if type_name == _ARRAY else tensor.numpy()[()]


def _rebuild_tuple(tree: Tree, cls: Any, items: list[Any]) -> Any:
    if not tree.keys:
        return tuple(items) if cls is None else cls(items)
    named_tuple = cls or namedtuple("Record", [str(key) for key in tree.keys], rename=True)
    return named_tuple(*items)


def _rebuild_dict_or_object(tree: Tree, cls: Any, items: list[Any], live: Mapping[str, Any]) -> Any:
    keys = [_original_key(key, live) for key in tree.keys]
    pairs = zip(keys, items, strict=True)
    if cls is None:
        return Record(pairs) if tree.type_name else dict(pairs)
    made = cls.__new__(cls)  # The arguments of its constructor are unknown.
    for key, item in pairs:
        if tree.kind == "dict":
            made[key] = item
        else:
            object.__setattr__(made, str(key), item)
    return made


def _original_key(stored: str | int, live: Mapping[str, Any]) -> Any:
    """Undo the storing of a key. Strings and integers are stored as they are, and any other key as its `repr`."""
    if not isinstance(stored, str) or repr(stored) in live:
        return stored
    return live.get(stored, stored)


def first_difference(expected: Tree, given: Tree, path: str = "") -> str | None:
    """Describe the first place where two calls differ in anything but their tensors, if there is one."""
    if _differ_at_root(expected, given):
        return f"{path or 'the arguments'} as {_describe(expected)}, but this call has {_describe(given)}"
    for index, (expected_child, given_child) in enumerate(zip(expected.children, given.children, strict=True)):
        difference = first_difference(expected_child, given_child, expected.child_path(path, index))
        if difference:
            return difference
    return None


def _differ_at_root(expected: Tree, given: Tree) -> bool:
    return (
        (expected.kind, expected.value, expected.keys) != (given.kind, given.value, given.keys)
        or len(expected.children) != len(given.children)
        or type(expected.value) is not type(given.value)  # 1, 1.0 and True are equal, but compute differently.
    )


def _describe(tree: Tree) -> str:
    if tree.kind in ("value", "opaque"):
        return repr(decode_scalar(tree.value))
    if tree.keys:
        return f"({', '.join(map(str, tree.keys))})"
    return "a tensor" if tree.kind == "tensor" else f"a {tree.kind} of {len(tree.children)}"
