"""Name the modules of a function without scopes after the weights that they read.

Equinox and Flax NNX do not say which module an equation belongs to, but a weight's path in its tree does.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby, takewhile
from typing import Any

import jax

from neuronscope.runtime.fences.jax import bodies_in, is_literal, jaxpr_and_constants, module_call_of, scope_names

Scope = tuple[str, ...]
"""The parts of a module's path."""


def path_parts(keys: Iterable[Any]) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in keys]


def holder_of(keys: Iterable[Any]) -> Scope:
    """Return the module that holds the leaf at a path. Flax adds a collection before it, and NNX a box after it."""
    parts = path_parts(keys)
    if parts[-1:] == ["value"]:
        parts.pop()
    if parts[:1] in (["params"], ["batch_stats"]):
        parts.pop(0)
    return tuple(parts[:-1])


def holders_around(function: Callable[..., Any]) -> dict[int, Scope]:
    """Return the module of each array that a function holds or closes over, by the array's `id`."""
    function = inspect.unwrap(function)
    trees = [function, getattr(function, "__self__", None), *getattr(function, "args", ())]
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        trees += [*variables.nonlocals.values(), *variables.globals.values()]
    return {id(leaf): holder_of(keys) for tree in trees for keys, leaf in jax.tree.leaves_with_path(tree)}


def has_own_scopes(body: Any) -> bool:
    """Return whether a function names its modules. Equinox names only their classes, and `einsum` its subscripts."""
    return any(
        not name.startswith("eqx.") and "->" not in name and "," not in name
        for inner in bodies_in(body)
        for equation in jaxpr_and_constants(inner)[0].eqns
        for name in scope_names(equation)
    )


def _shared(scopes: Iterable[Scope]) -> Scope:
    alike = takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes, strict=False))
    return tuple(parts[0] for parts in alike)


def modules_by_weights(jaxpr: Any, holders: Mapping[Any, Scope], outer: Scope) -> list[Scope]:
    """Return the module of each equation. `holders` gives that of each variable that is a weight."""
    read = _modules_read(jaxpr, dict(holders))
    # A norm takes its statistics before it reads a weight, within the same call of its module.
    for call, group in groupby(range(len(read)), key=lambda position: module_call_of(jaxpr.eqns[position])):
        positions = list(group)
        found = {read[position] for position in positions} - {None}
        if call is not None and len(found) == 1:
            read[positions[0] : positions[-1] + 1] = [*found] * len(positions)

    modules: list[Scope] = []
    for module, run in groupby(read):
        end = len(modules) + len(list(run))
        if module is None:
            is_inner = bool(modules) and end < len(read)
            module = _between(modules[-1], read[end] or ()) if is_inner else outer
        modules += [module] * (end - len(modules))
    return modules


def _modules_read(jaxpr: Any, holders: dict[Any, Scope]) -> list[Scope | None]:
    """Return the module of the weights that each equation reads. What follows from weights alone counts as one."""
    modules: list[Scope | None] = []
    for equation in jaxpr.eqns:
        variables = [atom for atom in equation.invars if not is_literal(atom)]
        read = [holders[variable] for variable in variables if variable in holders]
        modules.append(_shared(read) if read else None)
        if read and len(read) == len(variables):
            holders.update(dict.fromkeys(equation.outvars, _shared(read)))
    return modules


def _between(earlier: Scope, later: Scope) -> Scope:
    """Return the module that holds two others. What follows a numbered layer, such as its residual sum, is its own."""
    shared = _shared([earlier, later])
    layer = earlier[: len(shared) + 1]
    return layer if layer and layer[-1].isdecimal() else shared
