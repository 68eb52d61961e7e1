"""A `.pt2` from `torch.export`. Loading one can unpickle, so it is code, like a Python file."""

import logging
from pathlib import Path

import torch

from neuronscope.runtime.frontends.models.factory import in_dtype
from neuronscope.runtime.frontends.models.request import Built, Request
from neuronscope.runtime.frontends.pytorch.fx_graphs import LocatingInterpreter
from neuronscope.traces.errors import FileError, describe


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
        interpreter = LocatingInterpreter(module)
        module.forward = lambda *args, **kwargs: interpreter.run(*args, *kwargs.values())
        return Built(model=module, args=args, kwargs=kwargs, unrounded=unrounded)
