"""Load a `.keras` file, at the sizes that the request gives its open dimensions."""

from pathlib import Path

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.frontends.keras.module import KerasModule, declared_inputs
from neuronscope.runtime.frontends.keras.reading import read_model
from neuronscope.runtime.frontends.models.factory import in_dtype, weights_of
from neuronscope.runtime.frontends.models.open_sizes import OpenSizes
from neuronscope.runtime.frontends.models.request import Built, Request


class KerasSource:
    """The loader of a `.keras` file. Keras reads the weights with the layers, so even a shape-only run loads them."""

    def __init__(self, path: Path, request: Request) -> None:
        self.name = path.name
        self.request = request
        model = read_model(path, trusts_code=request.trust_remote_code)
        self._sizes = OpenSizes(declared_inputs(model, path.name), request)
        self.takes_batch = self._sizes.takes_batch
        self._module = KerasModule(model, path.name, TORCH_DTYPES[request.dtype] if request.dtype else None)
        self._unrounded_weights = weights_of(self._module)

    def check_has_weights(self) -> None:
        """They were read with the model."""

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        inputs = self._sizes.example(batch, shape_only=shape_only)
        module, inputs, unrounded = in_dtype(self._module.eval(), inputs, self.request.dtype)
        if unrounded is not None:  # An earlier build may already have cast the module.
            unrounded = unrounded._replace(weights=self._unrounded_weights.copy)
        workload = self._sizes.workload(batch)
        return Built(
            model=module, kwargs=inputs, workload=workload, notes=self._sizes.notes(batch), unrounded=unrounded
        )
