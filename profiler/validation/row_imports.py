"""Keep the Python files beside one row's model from being imported by another row."""

import pkgutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from neuronscope.runtime.frontends.models.reference import PythonFunction, parse_model

_ALWAYS_LOADED = sys.stdlib_module_names | {"__main__", "neuronscope", "numpy", "pandas", "torch"}
"""Every command has these before it loads a model, so no neighbour takes their place."""


@contextmanager
def own_imports(model: str | None) -> Iterator[None]:
    """Let a model's file import its neighbours, whatever other rows have imported under the same names.

    Afterwards, what it added to `sys.path` is forgotten, with the modules that were found there.
    """
    reference = parse_model(model)
    if not isinstance(reference, PythonFunction):
        yield
        return
    folder = reference.path.resolve().parent
    neighbours = {module.name for module in pkgutil.iter_modules([str(folder)])}
    hidden = _take_out(neighbours - _ALWAYS_LOADED)
    earlier_path, earlier_names = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        added = {Path(entry).resolve() for entry in sys.path if entry not in earlier_path}
        # A library that stays loaded still needs the folders that it added, as setuptools does.
        folders = {folder} | {path for path in added if not path.is_relative_to(Path(sys.prefix).resolve())}
        new_names = [name for name in sys.modules.keys() - earlier_names if "." not in name]
        _take_out({name for name in new_names if _lies_in(sys.modules[name], folders)})
        sys.modules.update(hidden)
        sys.path[:] = [entry for entry in sys.path if entry in earlier_path or Path(entry).resolve() not in folders]


def _take_out(top_names: Collection[str]) -> dict[str, ModuleType]:
    """Remove these modules and their submodules from those that Python has loaded, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in top_names}


def _lies_in(module: ModuleType, folders: set[Path]) -> bool:
    """Tell whether a module or package is directly in one of the folders. Those of a virtual environment are deeper."""
    spec = getattr(module, "__spec__", None)
    if spec is None:
        return False
    places = spec.submodule_search_locations or [spec.origin]
    return any(place and Path(place).parent.resolve() in folders for place in places)
