"""A contract type for `lint-imports`, which keeps other libraries' private names inside the fences.

Import Linter's own contracts see neither attribute access nor the submodules of an external package, so this one reads
the syntax tree of each module. `pyproject.toml` registers and configures it.
"""

import ast
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output

_OWN_OBJECTS = ("self", "cls", "super()")
_ATTRIBUTE_FUNCTIONS = ("getattr", "setattr", "hasattr", "delattr")


class FenceContract(Contract):
    """Forbids private imports, attributes and keyword arguments everywhere but in one package."""

    fences = fields.StringField()
    """The modules of this package may use private names. All others under the same root package are checked."""
    private_modules = fields.ListField(subfield=fields.StringField())
    """These modules count as private although their names have no underscore."""
    public_names = fields.ListField(subfield=fields.StringField())
    """These attributes count as public despite their underscore. A name without a dot is allowed on any object."""

    @property
    def _root_package(self) -> str:
        return self.fences.partition(".")[0]

    def check(self, graph: ImportGraph, verbose: bool, **kwargs: Any) -> ContractCheck:
        violations = []
        for module in sorted(graph.modules):
            if not _is_within(module, self._root_package) or _is_within(module, self.fences):
                continue
            path = _source_file(module)
            uses = self._private_uses(ast.parse(path.read_bytes()))
            violations += [f"{os.path.relpath(path)}:{line}: {name}" for line, name in sorted(uses)]
        return ContractCheck(kept=not violations, metadata={"violations": violations})

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(f"These names are private. Use a public API, or move the use into {self.fences}.")
        output.new_line()
        for violation in check.metadata["violations"]:
            output.print_error(violation, bold=False)
        output.new_line()

    def _private_uses(self, tree: ast.Module) -> Iterator[tuple[int, str]]:
        """Yield the line and the name of each use of something private."""
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in _imported_names(node):
                    if self._is_private_import(name):
                        yield node.lineno, name
            elif isinstance(node, ast.keyword):
                if node.arg is not None and _is_private(node.arg):
                    yield node.lineno, f"{node.arg}="
            elif access := _attribute_access(node):
                owner, attribute = access
                if self._is_private_attribute(owner, attribute):
                    yield node.lineno, f"{owner}.{attribute}"

    def _is_private_import(self, name: str) -> bool:
        if _is_within(name, self._root_package):
            return False
        if any(_is_within(name, module) for module in self.private_modules):
            return True
        return any(_is_private(part) for part in name.split("."))

    def _is_private_attribute(self, owner: str, attribute: str) -> bool:
        full_name = f"{owner}.{attribute}"
        if owner in _OWN_OBJECTS or attribute in self.public_names or full_name in self.public_names:
            return False
        return _is_private(attribute) or full_name in self.private_modules


def _is_private(name: str) -> bool:
    """A leading underscore makes a name private, except in a special name such as `__init__`."""
    return name.startswith("_") and not (name.startswith("__") and name.endswith("__"))


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")


def _source_file(module: str) -> Path:
    """Find a module's file without importing it or its parents."""
    root_package, *parts = module.split(".")
    path = Path(find_spec(root_package).submodule_search_locations[0], *parts)
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return file.resolve()


def _imported_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [f"{node.module}.{alias.name}" for alias in node.names]


def _attribute_access(node: ast.AST) -> tuple[str, str] | None:
    """Return the source text of the owner and the attribute's name, for `a.b` or a call like `getattr(a, "b")`."""
    match node:
        case ast.Attribute(value=owner, attr=attribute):
            return ast.unparse(owner), attribute
        case ast.Call(func=ast.Name(id=function), args=[owner, ast.Constant(value=str(attribute)), *_]):
            if function in _ATTRIBUTE_FUNCTIONS:
                return ast.unparse(owner), attribute
    return None
