"""`--quantize`, `--quantize-activations` and `--kv-dtype`: round values to a narrow format, and store them so."""

from math import prod
from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Buffer, Graph, Node, View, new_view, origin_of
from neuronscope.runtime.ir.patterns import matcher
from neuronscope.runtime.ir.storage import ACTIVATION_FORMATS, FORMATS
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.entry import Quantization
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import FLOATS, SIZE_BYTES


def _rounding(view: View, axes: tuple[int, ...], to: str, device: Device, buffers: list[Buffer], **fields: Any) -> Node:
    """One scale covers `axes`, or a group along them."""
    bits = FORMATS[to].bits(prod(view.shape[axis] for axis in axes))
    result = new_view(buffers, view.shape, view.dtype, like=view.strides, stored_bits=bits, stored_as=to, **fields)
    arguments: dict[str, Any] = {"self": view, "axes": axes, "to": to, "largest": device.fp8_e4m3_largest}
    return Node("neuronscope.quantize", arguments, (result,))


def _quantization_of(node: Node) -> Quantization:
    rule = operator_of(node).quantization
    return (rule(node) if rule else None) or Quantization("", (), "", ())


def quantize_weights(graph: Graph, weight_format: str, keep: str | None, device: Device) -> Graph:
    if weight_format == "none":
        return graph
    buffers, prelude, nodes = list(graph.buffers), list(graph.prelude), []
    stored: dict[tuple[View, tuple[int, ...]], View] = {}
    is_kept = matcher(keep)
    for node in graph.nodes:
        name, axes, _, _ = _quantization_of(node)
        weight = node.get(name)
        origin = origin_of(buffers, weight.buffer) if weight and weight.dtype in FLOATS and weight.elements else None
        if origin is not None and not is_kept(node.module):
            if (weight, axes) not in stored:
                label = buffers[weight.buffer].name
                prelude.append(_rounding(weight, axes, weight_format, device, buffers, name=label, origin=origin))
                stored[weight, axes], buffers[-1] = prelude[-1].output, replace(buffers[-1], kind="constant")
            node = replace(node, arguments=node.arguments | {name: stored[weight, axes]})
        nodes.append(node)
    return replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=tuple(nodes))


def quantize_activations(graph: Graph, weight_format: str, device: Device) -> Graph:
    """The other side of each product with a quantized weight, with scales worked out anew in each call."""
    dtype, peaks = FORMATS[weight_format].multiplies_as, device.matmul_flops_per_s
    if dtype is None or peaks.get(dtype, 0) <= peaks.get(device.matmul_dtype("bf16") or "", 0):
        return graph.noting(
            Note.warning(
                f"--quantize-activations has no effect, because {device.chip} multiplies no faster in "
                f"{weight_format}. Trn2 gains from fp8, and Trn3 from fp8, mxfp8 and mxfp4."
            )
        )
    buffers, nodes = list(graph.buffers), []
    made: dict[int, dict[tuple[View, tuple[int, ...]], View]] = {}
    for node in graph.nodes:
        weight_name, _, name, axes = _quantization_of(node)
        weight = node.get(weight_name)
        if weight and buffers[weight.buffer].stored_as == weight_format and buffers[weight.buffer].origin is not None:
            source = node[name]
            forms = made.setdefault(source.buffer, {})
            if source.elements and (source, axes) not in forms:
                rounding = _rounding(source, axes, ACTIVATION_FORMATS[dtype], device, buffers)
                nodes.append(replace(rounding, module=node.module, source=node.source))
                forms[source, axes] = rounding.output
            arguments = node.arguments | {name: forms.get((source, axes), source)}
            node = replace(node, arguments=arguments, multiplies_as=dtype)
        for view in node.written:
            made.pop(view.buffer, None)
        nodes.append(node)
    return replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))


def narrow_caches(graph: Graph, cache_format: str, device: Device) -> Graph:
    """Keys and values are rounded as they are written, with a scale for each head of each token."""
    buffers, nodes = list(graph.buffers), []
    is_found = False
    for node in graph.nodes:
        if operator_of(node).writes_cache and not node.is_executor_only and _is_key_value_cache(node.output, buffers):
            is_found, cache = True, node.output
            bits = FORMATS[cache_format].bits(cache.shape[-1])
            if bits < 8 * SIZE_BYTES[cache.dtype]:
                rounded = {}
                for view in node.operands:
                    is_new = buffers[view.buffer].kind != "cache" and view.dtype == cache.dtype
                    if is_new and view.shape and view.elements:
                        rounding = _rounding(view, (len(view.shape) - 1,), cache_format, device, buffers)
                        nodes.append(replace(rounding, module=node.module, source=node.source))
                        rounded[view] = rounding.output
                for view in (cache, *(view for view in node.operands if buffers[view.buffer].kind == "cache")):
                    if view.dtype == cache.dtype:
                        buffers[view.buffer] = replace(buffers[view.buffer], stored_bits=bits, stored_as=cache_format)
                node = node.with_views(lambda view: rounded.get(view, view))  # noqa: B023  (it is called at once)
        nodes.append(node)
    if not is_found:
        return graph.noting(Note.warning("--kv-dtype has no effect without a cache. Add --phase prefill or decode."))
    return replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))


def _is_key_value_cache(view: View, buffers: list[Buffer]) -> bool:
    """A state-space layer's state is a running sum, in which rounding errors would pile up."""
    buffer = buffers[view.buffer]
    return (
        buffer.kind == "cache"
        and "state" not in buffer.name
        and view.dtype in FLOATS
        and len(view.shape) > 1
        and view.elements > 0
    )
