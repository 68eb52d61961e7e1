"""A `.pt2` from `torch.export`. Loading one can unpickle, so it is code, like a Python file."""

import logging
import re
from pathlib import Path
from typing import Any

import torch

from neuronscope.runtime.frontends.models.factory import in_dtype
from neuronscope.runtime.frontends.models.request import Built, Request
from neuronscope.runtime.frontends.pytorch.locations import short_path
from neuronscope.runtime.frontends.pytorch.recorder import current_recording
from neuronscope.traces.errors import FileError, describe


def _module_of(node: torch.fx.Node) -> str:
    """Return the path of the innermost module that ran a node."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths else ""


def _source_line_of(node: torch.fx.Node) -> str:
    """Return the innermost line of a node's stack, preferring the user's code to PyTorch's."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"{short_path(file)}:{line}" for file, line in frames]
    own_lines = [line for line in lines if not line.startswith("torch/")]
    if own_lines:
        return own_lines[-1]
    return lines[-1] if lines else ""


class _LocatingInterpreter(torch.fx.Interpreter):
    """An interpreter that gives each operator the module and line that it had before export."""

    def run_node(self, n: torch.fx.Node) -> Any:
        if recording := current_recording():
            recording.locations.fixed = _module_of(n), _source_line_of(n)
        return super().run_node(n)


class ExportedSource:
    """The loader of a `.pt2` file."""

    takes_batch = False

    def __init__(self, path: Path, request: Request) -> None:
        self.name = path.name
        self.request = request
        request.check_not_given("phase", "batch", "seq", "prompt", reason="its inputs were fixed when it was exported")
        logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs a traceback before it raises.
        try:
            self._exported = torch.export.load(path)
        except Exception as error:
            raise FileError(
                f"Cannot load {path} ({describe(error)}). Write it again with torch.export.save."
            ) from error
        if self._exported.example_inputs is None:
            raise FileError(f"{path} holds no example inputs. Export it again, and leave its example_inputs in place.")

    def check_has_weights(self) -> None:
        """Only reading the file tells."""

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        module = self._exported.module(check_guards=False)
        module, (args, kwargs), unrounded = in_dtype(module, self._exported.example_inputs, self.request.dtype)
        interpreter = _LocatingInterpreter(module)
        interpreter.extra_traceback = False
        module.forward = lambda *args, **kwargs: interpreter.run(*args, *kwargs.values())
        return Built(model=module, args=args, kwargs=kwargs, unrounded=unrounded)
