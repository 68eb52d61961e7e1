"""From a MODEL argument to a captured graph."""

from collections.abc import Callable

from msgspec.structs import replace

from neuronscope.runtime.compiler.training.loss import with_loss
from neuronscope.runtime.frontends.models.demo import demo
from neuronscope.runtime.frontends.models.exported import ExportedSource
from neuronscope.runtime.frontends.models.factory import FactorySource, import_function
from neuronscope.runtime.frontends.models.layout import Layout, layout_of, require_extra
from neuronscope.runtime.frontends.models.reference import (
    MODEL_FORMS,
    Demo,
    ExportedProgram,
    ForeignModel,
    HubId,
    KerasFile,
    LocalFolder,
    OnnxFile,
    PythonFunction,
)
from neuronscope.runtime.frontends.models.request import DIFFUSION_OPTIONS, Request, Source, Unrounded
from neuronscope.runtime.frontends.pytorch.call import Captured, capture, owner_of
from neuronscope.runtime.ir.chain import Chain
from neuronscope.runtime.ir.graph import FIXED_KINDS
from neuronscope.runtime.ir.patterns import matcher
from neuronscope.traces.errors import InputError

Progress = Callable[[str], None]


def find_source(request: Request) -> Source:
    """Return the loader for the request's MODEL. A stored program has none, because it is already a graph."""
    reference = request.reference
    layout = layout_of(request)
    if layout is Layout.PIPELINE:
        raise InputError(
            f"{request.model} is a diffusers pipeline of several programs, which only `run` and `sweep` take. Name the "
            "folder of one of its components, such as its unet or its transformer."
        )
    if layout is not Layout.COMPONENT:
        request.check_not_given(*DIFFUSION_OPTIONS, reason="it is not a diffusion model")
        if not request.uses_cache and not isinstance(reference, ForeignModel):
            request.check_not_given("image_size", reason="it is not a diffusion model, and only prefill reads an image")
    if isinstance(reference, Demo):
        return FactorySource("demo", demo, request)
    if isinstance(reference, PythonFunction):
        function = import_function(reference.path, reference.function)
        return FactorySource(f"{reference.path.name}:{reference.function}", function, request)
    if isinstance(reference, ExportedProgram):
        return ExportedSource(reference.path, request)
    if isinstance(reference, ForeignModel):
        return _foreign_source(reference, request)
    if isinstance(reference, LocalFolder | HubId):
        return _published_source(reference, layout, request)
    raise InputError(
        f"{reference.path} is not a kind of file that can be run. MODEL is {MODEL_FORMS}; a trace is opened with "
        "`neuron-profile view`."
    )


def _foreign_source(reference: ForeignModel, request: Request) -> Source:
    """Return the loader of another framework's file. Each needs an extra, so it is imported only here."""
    if isinstance(reference, KerasFile):
        require_extra("keras", request, "a Keras model")
        from neuronscope.runtime.frontends.models.keras_file import KerasSource

        return KerasSource(reference.path, request)
    if isinstance(reference, OnnxFile):
        require_extra("onnx", request, "an ONNX model")
        from neuronscope.runtime.frontends.onnx.reading import read_model

        model = read_model(reference.path)
    else:
        require_extra("tensorflow", request, "a TensorFlow SavedModel", also=("tf2onnx", "onnx"))
        from neuronscope.runtime.frontends.tensorflow.saved_model import read_saved_model

        model = read_saved_model(reference.folder, trusts_code=request.trust_remote_code)
    from neuronscope.runtime.frontends.models.onnx_file import OnnxSource

    return OnnxSource(model, request)


def _published_source(reference: LocalFolder | HubId, layout: Layout | None, request: Request) -> Source:
    """Return the loader of a folder or an id. Each library takes seconds to import, so only its own models wait."""
    if layout is Layout.ADAPTER:
        require_extra("peft", request, layout.value)
        from neuronscope.runtime.frontends.models.adapter import AdapterSource

        return AdapterSource(reference, request)
    if layout is Layout.COMPONENT:
        require_extra("diffusers", request, layout.value)
        from neuronscope.runtime.frontends.models.diffusion.lone_component import ComponentSource

        return ComponentSource(reference, request)
    from neuronscope.runtime.frontends.models.huggingface import HuggingFaceSource

    return HuggingFaceSource(reference, request)


def load_chain(request: Request, progress: Progress) -> Chain | None:
    """Return the programs of a diffusers pipeline, or None if the request's MODEL is not one."""
    reference = request.reference
    if not isinstance(reference, LocalFolder | HubId) or layout_of(request) is not Layout.PIPELINE:
        return None
    require_extra("diffusers", request, Layout.PIPELINE.value)
    progress(f"Reading {request.model}")
    from neuronscope.runtime.frontends.models.diffusion.pipeline import PipelineLoader

    return PipelineLoader(reference, request).chain(progress)


def capture_source(
    source: Source, *, shape_only: bool, microbatches: int = 1, batch: int | None = None, unrounded: str | None = None
) -> Captured:
    """Build a model and capture one call of it.

    The weights of the modules that match `unrounded` keep the values that they had before `--dtype`.
    """
    built = source.build(shape_only=shape_only, batch=batch)
    trains = source.request.phase == "train"
    # An exported module refuses to change its mode.
    if trains and not isinstance(source, ExportedSource):
        owner = owner_of(built.model)
        if owner is not None:
            owner.train()
    captured = capture(
        built.model, built.args, built.kwargs, shape_only=shape_only, microbatches=microbatches, trains=trains
    )
    graph = replace(captured.graph, name=source.name, workload=built.workload or captured.graph.workload)
    if built.annotate:
        graph = built.annotate(graph)
    if trains:
        graph = with_loss(replace(graph, workload=replace(graph.workload, phase="train")))
        captured = replace(captured, eager_outputs=None)
    graph = replace(graph, narrowed_to=source.request.narrow_dtype)
    captured = replace(captured, graph=graph.noting(*built.notes))
    if graph.narrowed_to and unrounded:
        return with_unrounded(captured, built.unrounded, unrounded)
    return captured


def with_unrounded(captured: Captured, unrounded: Unrounded | None, modules: str) -> Captured:
    """Give the weights of the matching modules the values that they had before `--dtype`.

    The executor rounds each value to its buffer's type, so the results differ only where `--keep` widens that type.
    """
    if unrounded is None or captured.values is None:
        return captured
    graph = captured.graph
    values = dict(captured.values)
    wide_weights = unrounded.weights()
    is_chosen = matcher(modules)
    operands = {view.buffer for node in graph.nodes if is_chosen(node.module) for view in node.operands}
    for index in operands:
        buffer = graph.buffers[index]
        if buffer.kind not in FIXED_KINDS or buffer.name not in wide_weights:
            continue
        wide = wide_weights[buffer.name]
        if wide.shape == values[index].shape and wide.stride() == values[index].stride():
            values[index] = wide
    return replace(captured, values=values, unrounded_example=unrounded.inputs)
