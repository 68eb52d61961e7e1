"""Small ONNX files, and their results in onnxruntime."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import torch

from neuronscope.runtime.frontends.models.loader import find_source
from neuronscope.runtime.frontends.models.request import Request


def written(text, path="model.onnx", *, opset=18, **weights):
    """Write a graph that is given in ONNX's own text form. A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> model {text}')
    generator = np.random.default_rng(0)
    for name, value in weights.items():
        array = generator.standard_normal(value, np.float32) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    Path(path).write_bytes(model.SerializeToString())
    return str(path)


def exported(model, inputs, path="model.onnx", *, opset=14, open_axes=None):
    """Export as most files on the Hub were. Before opset 17, even layer norms are spelled out."""
    with warnings.catch_warnings(action="ignore"):
        axes = dict.fromkeys(inputs, open_axes) if open_axes else None
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
    return str(path)


def built(path, **options):
    return find_source(Request(model=str(path), **options)).build(shape_only=False)


def onnxruntime_results(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {
        output.name: torch.from_numpy(result) for output, result in zip(session.get_outputs(), results, strict=True)
    }
