"""Load an ONNX model, at the sizes that the request gives its open dimensions."""

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.frontends.models.factory import in_dtype
from neuronscope.runtime.frontends.models.open_sizes import OpenSizes
from neuronscope.runtime.frontends.models.request import Built, NoWeightsError, Request
from neuronscope.runtime.frontends.onnx.graph import Model
from neuronscope.runtime.frontends.onnx.inputs import declared_inputs
from neuronscope.runtime.frontends.onnx.module import OnnxModule
from neuronscope.runtime.frontends.onnx.support import check_supported
from neuronscope.traces.notes import Note


class OnnxSource:
    """The loader of a `.onnx` file, and of a SavedModel that has been converted to one."""

    def __init__(self, model: Model, request: Request) -> None:
        self.name = model.name
        self.request = request
        self._model = model
        check_supported(model)
        self._sizes = OpenSizes(declared_inputs(model), request)
        self.takes_batch = self._sizes.takes_batch
        self._stored = [stored for graph in model.graph.with_subgraphs() for stored in graph.stored.values()]
        for stored in self._stored:
            if stored.has_values:
                stored.check_complete()

    def check_has_weights(self) -> None:
        for stored in self._stored:
            if not stored.has_values:
                raise NoWeightsError(f"its weights are in {stored.data_path}, which is missing")

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        if not shape_only:
            self.check_has_weights()
        torch.manual_seed(0)  # A speech model's shapes may depend on its random numbers.
        dtype = self.request.dtype
        module = OnnxModule(self._model, shape_only=shape_only, float_type=TORCH_DTYPES[dtype] if dtype else None)
        inputs = self._sizes.example(batch, shape_only=shape_only)
        module, inputs, unrounded = in_dtype(module.eval(), inputs, dtype)
        notes = self._sizes.notes(batch)
        if module.stored_formats:
            text = (
                "The file's quantized weights stay narrow in memory, and are multiplied as floats. Its rounding of "
                "activations is timed as written. For a chip's own 8-bit matmuls, give --quantize the float model."
            )
            notes += (Note(text),)
        return Built(
            model=module, kwargs=inputs, workload=self._sizes.workload(batch), notes=notes, unrounded=unrounded
        )
