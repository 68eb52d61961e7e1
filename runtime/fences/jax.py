"""Every use of JAX's internals, so that an upgrade has one file to check.

These are `jax.extend`, the source and debug information of a jaxpr, and the names and parameters of the primitives
that hold other jaxprs or draw random bits. The parameters of the remaining primitives follow the public functions of
`jax.lax`.
"""

import contextlib
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend import core

_CALL_PRIMITIVES = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "remat")
_JAX_FOLDER = Path(jax.__file__).parent
_LIBRARY_PREFIXES = (f"{_JAX_FOLDER}{os.sep}", f"{_JAX_FOLDER}lib")  # The second one matches jaxlib.
_FRAMEWORK_FILES = re.compile(r"[\\/](flax|equinox|jaxtyping)[\\/]")
"""Like PyTorch's own layers, those of these libraries get the line that called them."""


class Call(NamedTuple):
    """An equation that runs another jaxpr once, as `jax.jit` and `jax.checkpoint` do."""

    body: Any


class Cond(NamedTuple):
    """An equation whose first operand chooses the jaxpr that runs on the other operands."""

    branches: Sequence[Any]


class While(NamedTuple):
    """A loop whose operands are the condition's constants, the body's constants, and then the carried values."""

    condition: Any
    body: Any
    condition_constant_count: int
    body_constant_count: int


class Scan(NamedTuple):
    """A loop whose operands are the body's constants, the carried values, and then arrays with a row for each step."""

    body: Any
    constant_count: int
    carried_count: int
    length: int
    is_reversed: bool


def control_flow_of(equation: Any) -> Call | Cond | While | Scan | None:
    """Describe an equation that runs other jaxprs. Return None for an ordinary primitive."""
    name = equation.primitive.name
    params = equation.params
    if name in _CALL_PRIMITIVES:
        return Call(body=params.get("jaxpr") or params["call_jaxpr"])
    if name == "cond":
        return Cond(branches=params["branches"])
    if name == "while":
        return While(
            condition=params["cond_jaxpr"],
            body=params["body_jaxpr"],
            condition_constant_count=params["cond_nconsts"],
            body_constant_count=params["body_nconsts"],
        )
    if name == "scan":
        return Scan(
            body=params["jaxpr"],
            constant_count=params["num_consts"],
            carried_count=params["num_carry"],
            length=params["length"],
            is_reversed=params["reverse"],
        )
    return None


def jaxpr_and_constants(body: Any) -> tuple[Any, Sequence[Any]]:
    """Take apart a body, which some primitives hold as a closed jaxpr and others as a bare one without constants."""
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def bodies_in(body: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield a body, and each body that its equations run, once."""
    seen = set() if seen is None else seen
    if id(body) in seen:
        return
    seen.add(id(body))
    yield body
    for equation in jaxpr_and_constants(body)[0].eqns:
        match control_flow_of(equation):
            case Call(inner) | Scan(inner):
                inner_bodies = [inner]
            case Cond(branches):
                inner_bodies = list(branches)
            case While(condition, inner):
                inner_bodies = [condition, inner]
            case None:
                inner_bodies = []
        for inner in inner_bodies:
            yield from bodies_in(inner, seen)


def is_literal(atom: Any) -> bool:
    """Return whether an operand of an equation holds its value, rather than naming a variable."""
    return isinstance(atom, core.Literal)


def scope_names(equation: Any) -> list[str]:
    """Return the names of the `jax.named_scope` blocks around an equation, outermost first."""
    # The stack also holds transformations, such as `jvp`.
    return [entry.name for entry in equation.source_info.name_stack.stack if type(entry).__name__ == "Scope"]


def _frames_outside_jax(equation: Any) -> list[Any]:
    """Return the frames that led to an equation, the innermost first."""
    traceback = equation.source_info.traceback
    skipped = (*_LIBRARY_PREFIXES, contextlib.__file__)
    return [frame for frame in traceback.frames if not frame.file_name.startswith(skipped)] if traceback else []


def calling_line(equation: Any) -> tuple[str, int] | None:
    """Return the file and line of the innermost frame of the model that led to an equation, if there is one."""
    for frame in _frames_outside_jax(equation):
        if not _FRAMEWORK_FILES.search(frame.file_name):
            return frame.file_name, frame.line_num
    return None


def module_call_of(equation: Any) -> Hashable | None:
    """Return a value that the equations of one call of a module share: the stack around its `__call__` method."""
    frames = _frames_outside_jax(equation)
    for depth, frame in enumerate(frames):
        if frame.function_name.endswith(".__call__"):
            return frame.function_name, *((outer.file_name, outer.line_num) for outer in frames[depth + 1 :])
    return None


def is_library_function(jaxpr: Any) -> bool:
    """Return whether a jaxpr was traced from one of JAX's own functions, such as `jax.nn.relu`."""
    defined_at = jaxpr.debug_info.func_src_info or ""
    return any(prefix in defined_at for prefix in _LIBRARY_PREFIXES)


def is_sampler(body: Any) -> bool:
    """Return whether a body was traced from one of the functions of `jax.random`."""
    jaxpr, _ = jaxpr_and_constants(body)
    return str(_JAX_FOLDER / "_src" / "random") in (jaxpr.debug_info.func_src_info or "")


def generator_of(key_dtype: Any) -> Any:
    """Return the functions with which one kind of key is seeded and split, and gives bits."""
    return key_dtype._impl


def random_body_of(equation: Any) -> Any | None:
    """Return a jaxpr that spells out a primitive on keys in integer arithmetic. Return None for any other primitive."""
    name = equation.primitive.name
    if name not in ("random_seed", "random_split", "random_fold_in", "random_bits"):
        return None
    params = equation.params
    generator = params.get("impl") or generator_of(equation.invars[0].aval.dtype)
    operands = tuple((atom.aval.shape, atom.aval.dtype) for atom in equation.invars)
    # The last argument is only part of the cache's key: this setting changes the numbers that a key gives.
    is_partitionable = jax.config.jax_threefry_partitionable
    return _random_body(name, generator, operands, params.get("shape"), params.get("bit_width"), is_partitionable)


@lru_cache(maxsize=256)
def _random_body(name: str, generator: Any, operands: Any, shape: Any, bit_width: Any, _is_partitionable: bool) -> Any:
    def as_key(words: Any) -> Any:
        return jax.random.wrap_key_data(words, impl=generator.name)

    def for_one(key_or_seed: Any, message: Any = None) -> Any:
        if name == "random_seed":
            return as_key(generator.seed(key_or_seed))
        words = jax.random.key_data(key_or_seed)
        if name == "random_split":
            return as_key(generator.split(words, shape))
        if name == "random_fold_in":
            return as_key(generator.fold_in(words, message))
        return generator.random_bits(words, bit_width, shape)

    def for_all(*arrays: Any) -> Any:
        common_shape = jax.numpy.broadcast_shapes(*(array.shape for array in arrays))
        function = for_one
        for _ in common_shape:
            function = jax.vmap(function)
        return function(*(jax.numpy.broadcast_to(array, common_shape) for array in arrays))

    return jax.make_jaxpr(for_all)(*(jax.ShapeDtypeStruct(*operand) for operand in operands))
