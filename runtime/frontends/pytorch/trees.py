"""Take nested Python values apart into tensors and a `Tree`, and put them together again."""

import dataclasses
import enum
import hashlib
import types
from collections import namedtuple
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from neuronscope.runtime.executor.arguments import SCALAR_TYPES, decode_scalar, encode_scalar
from neuronscope.runtime.ir.graph import Tree

_NEVER_OPENED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.nn.Module)

Live = dict[str, Any]
"""The classes and opaque objects that a tree names. A program read from a file has none."""


class Record(dict[Any, Any]):
    """Stands in for an output class whose code is absent: fields by name, by attribute or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


def flatten(value: Any, live: Live) -> tuple[list[torch.Tensor], Tree]:
    tensors: list[torch.Tensor] = []
    return tensors, _flatten(value, tensors, live, frozenset())


def _flatten(value: Any, tensors: list[torch.Tensor], live: Live, enclosing: frozenset[int]) -> Tree:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return Tree("tensor")
    if type(value) in SCALAR_TYPES:
        return Tree("value", value=encode_scalar(value))
    opened = None if id(value) in enclosing else _open(value)
    if opened is None:
        name = hashlib.sha256(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else repr(value)
        live[name] = value
        return Tree("opaque", value=name)
    kind, keys, items = opened
    type_name = "" if type(value) in (tuple, list, dict) else f"{type(value).__module__}.{type(value).__qualname__}"
    live[type_name] = type(value)
    for key in keys:
        live[repr(key)] = key
    children = tuple(_flatten(item, tensors, live, enclosing | {id(value)}) for item in items)
    return Tree(kind, children, tuple(key if type(key) in (str, int) else repr(key) for key in keys), None, type_name)


def _open(value: Any) -> tuple[Any, list[Any], list[Any]] | None:
    if isinstance(value, tuple):
        return "tuple", list(getattr(value, "_fields", ())), list(value)
    if isinstance(value, list):
        return "list", [], value
    if isinstance(value, dict):
        return "dict", list(value), list(value.values())
    if isinstance(value, _NEVER_OPENED):
        return None
    if hasattr(value, "__dict__"):
        return "object", list(vars(value)), list(vars(value).values())
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return "object", names, [getattr(value, name) for name in names]
    return None


def rebuild(tree: Tree, tensors: Iterator[Any], live: Mapping[str, Any]) -> Any:
    match tree.kind:
        case "tensor":
            return next(tensors)
        case "value":
            return decode_scalar(tree.value)
        case "opaque":
            return live.get(str(tree.value), tree.value)
    items = [rebuild(child, tensors, live) for child in tree.children]
    cls = live.get(tree.type_name) if tree.type_name else None
    if tree.kind == "list":
        return (cls or list)(items)
    if tree.kind == "tuple":
        if tree.keys:
            return (cls or namedtuple("Record", [str(key) for key in tree.keys], rename=True))(*items)
        return (cls or tuple)(items)
    keys = [live.get(key, key) if isinstance(key, str) and repr(key) not in live else key for key in tree.keys]
    if cls is None:
        return (Record if tree.type_name else dict)(zip(keys, items, strict=True))
    made = cls.__new__(cls)
    for key, item in zip(keys, items, strict=True):
        if tree.kind == "dict":
            made[key] = item
        else:
            object.__setattr__(made, str(key), item)
    return made


def first_difference(expected: Tree, given: Tree, path: str = "") -> str | None:
    """Where two calls differ in anything but their tensors."""
    if (expected.kind, expected.value, expected.keys) != (given.kind, given.value, given.keys) or (
        len(expected.children) != len(given.children) or type(expected.value) is not type(given.value)
    ):
        return f"{path or 'the arguments'} as {_describe(expected)}, but this call has {_describe(given)}"
    for index, pair in enumerate(zip(expected.children, given.children, strict=True)):
        if difference := first_difference(*pair, expected.child_path(path, index)):
            return difference
    return None


def _describe(tree: Tree) -> str:
    if tree.kind in ("value", "opaque"):
        return repr(decode_scalar(tree.value))
    if tree.keys:
        return f"({', '.join(map(str, tree.keys))})"
    return "a tensor" if tree.kind == "tensor" else f"a {tree.kind} of {len(tree.children)}"
