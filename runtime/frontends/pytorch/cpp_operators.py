"""Build C++ operators with PyTorch's extension tools. They compute on the host, and are timed on GpSimd."""

import hashlib
import os
import re
import shutil
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch.utils import cpp_extension

from neuronscope.runtime.fences.pytorch import registered_operators
from neuronscope.runtime.frontends.pytorch.declared import declare_cpp
from neuronscope.runtime.frontends.pytorch.recorder import not_recording
from neuronscope.traces.errors import FileError, InputError, describe
from neuronscope.traces.files import PathLike

MAX_ERROR_LINES = 12


class _Library(NamedTuple):
    """A library that has been loaded, with the hash of its sources and what it defines."""

    digest: str
    namespaces: set[bytes]
    operators: list[str]


_loaded: dict[str, _Library] = {}
_loading = threading.Lock()


def load(name: str, sources: PathLike | Sequence[PathLike], *, multicore: bool = False) -> Any:
    """Build the operators that `sources` define with `TORCH_LIBRARY`, and return their namespace of `torch.ops`.

    The build is kept, and is repeated only when a source or a header has changed. With `multicore`, they are timed on
    all eight GpSimd processors rather than on one.
    """
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise InputError(f"A library's name is letters, digits and underscores, and not '{name}'.")
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    paths = [Path(source).resolve() for source in sources]
    code = _read_sources(paths)
    digest = hashlib.sha256(code).hexdigest()
    namespaces = set(re.findall(rb"TORCH_LIBRARY\s*\(\s*(\w+)", code))
    with _loading, not_recording():
        _check_no_clash(name, digest, namespaces)
        if name not in _loaded:
            earlier = registered_operators()
            _build(name, paths, digest)
            _loaded[name] = _Library(digest, namespaces, sorted(registered_operators() - earlier))
    operators = _loaded[name].operators
    if not operators:
        raise InputError(f"The sources of {name} define no operator. Declare one in a TORCH_LIBRARY block.")
    for operator in operators:
        declare_cpp(operator, multicore=multicore)
    namespace = operators[0].partition(".")[0]
    return getattr(torch.ops, namespace)


def _read_sources(paths: list[Path]) -> bytes:
    try:
        return b"\n".join(path.read_bytes() for path in paths)
    except OSError as error:
        raise FileError(
            f"Cannot read the source {str(error.filename)[:200]}: {error.strerror}. Give the paths of C++ files."
        ) from error


def _check_no_clash(name: str, digest: str, namespaces: set[bytes]) -> None:
    """Refuse other code under a name or namespace in use. PyTorch ends the process if one is defined twice."""
    for loaded_name, library in _loaded.items():
        is_same_library = loaded_name == name and library.digest == digest
        shares_a_name = loaded_name == name or not namespaces.isdisjoint(library.namespaces)
        if shares_a_name and not is_same_library:
            raise InputError(
                f"The library {loaded_name} is loaded already with these names, and PyTorch cannot replace an "
                "operator. Start Python again, or use another name and namespace."
            )


@contextmanager
def _tools_on_path() -> Iterator[None]:
    """Check that the build tools exist, with this Python's scripts on PATH.

    Ninja is installed among those scripts, and the virtual environment may not have been activated.
    """
    earlier = os.environ.get("PATH", "")
    os.environ["PATH"] = os.pathsep.join((earlier, sysconfig.get_path("scripts")))
    try:
        compiler = cpp_extension.get_cxx_compiler()
        if not shutil.which(compiler.strip().partition(" ")[0]):
            raise InputError(f"There is no C++ compiler '{compiler}'. Install g++ or clang, or name yours in CXX.")
        if not shutil.which("ninja"):
            raise InputError("Building C++ needs Ninja. Install it with `pip install 'neuronscope[ninja]'`.")
        yield
    finally:
        os.environ["PATH"] = earlier


def _build(name: str, paths: list[Path], digest: str) -> None:
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    key = hashlib.sha256(f"{digest}{paths}{torch.__version__}".encode()).hexdigest()[:16]
    folder = Path(root, f"neuronscope-{name}-{key}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _tools_on_path(), FileLock(folder / "building.lock"):
            # PyTorch's own lock file outlives a killed build, and the next build would wait for it forever.
            (folder / "lock").unlink(missing_ok=True)
            files = [str(path) for path in paths if path.suffix not in (".h", ".hpp")]
            cpp_extension.load(name, files, ["-O2"], build_directory=str(folder), is_python_module=False)
    except RuntimeError as error:
        lines = [f"The C++ of {name} does not compile. Mend this error:", *_first_error_lines(str(error))]
        raise InputError("\n".join(lines)) from error
    except OSError as error:
        cause = describe(error.__cause__ or error)
        raise InputError(
            f"The library {name} cannot be built or loaded in {folder} ({cause}). Check that the folder is writable, "
            "and that the sources define each function that they use."
        ) from error


def _first_error_lines(build_log: str) -> list[str]:
    """Return a few lines from the compiler's first error on, or from the start if the log shows no error."""
    lines = build_log.splitlines()
    start = next((index for index, line in enumerate(lines) if re.search(r"error( \w+)?:", line)), 0)
    return [line for line in lines[start : start + MAX_ERROR_LINES] if not line.startswith("ninja:")]
