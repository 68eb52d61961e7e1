"""Run a graph of `torch.fx`, telling the recording where in the model each of its operators came from."""

from collections.abc import Callable
from typing import Any

import torch

from neuronscope.runtime.frontends.pytorch.locations import model_line_in
from neuronscope.runtime.frontends.pytorch.recorder import current_recording


def _module_of(node: torch.fx.Node) -> str:
    """Return the path of the innermost module that ran a node."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths else ""


class LocatingInterpreter(torch.fx.Interpreter):
    """An interpreter that gives each operator the module and line that it had in the model."""

    def __init__(self, module: torch.nn.Module, plain_path: Callable[[str], str] = str) -> None:
        """`plain_path` turns the graph's spelling of a module's path into the model's."""
        super().__init__(module)
        self.extra_traceback = False
        self._plain_path = plain_path

    def run_node(self, n: torch.fx.Node) -> Any:
        if recording := current_recording():
            recording.locations.fixed = self._plain_path(_module_of(n)), model_line_in(n.meta.get("stack_trace") or "")
        return super().run_node(n)
