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


def with_many_features():
    """Write a model with open sizes, external data, arithmetic on shapes, attention, a branch and a loop."""
    text = """(float[batch, 2, 6, 6] image, int64[batch, sequence] ids) => (float[batch, 4] y, float[2, batch, 4] steps)
    <int64[2] rest = {4, -1}, int64 two = {2}, float half = {0.5}, int64[1] middle = {1}> {
        ["/stem/Conv"] features = Conv<pads = [1, 0, 1, 1], strides = [1, 2]>(image, filters)
        pooled = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(features)
        samples = Shape<end = 1>(pooled)
        shape = Concat<axis = 0>(samples, rest)
        keys = Reshape(pooled, shape)
        ["/embed/Gather"] tokens = Gather(table, ids)
        queries = LayerNormalization<epsilon = 0.001>(tokens, gain)
        products = MatMul(queries, keys)
        scores = Mul(products, half)
        shares = Softmax<axis = -1>(scores)
        values = Transpose<perm = [0, 2, 1]>(keys)
        mixed = MatMul(shares, values)
        mean = ReduceMean<keepdims = 0>(mixed, middle)
        is_one = Equal(samples, middle)
        chosen = If<
            then_branch = first() => (float[batch, 4] a) { a = Tanh(mean) },
            else_branch = second() => (float[batch, 4] b) { b = Cast<to = 1>(mean) }
        >(is_one)
        y, steps = Loop<body = step(int64 count, bool again, float[batch, 4] state)
            => (bool more, float[batch, 4] next, float[batch, 4] seen) {
                more = Identity(again)
                next = Gemm<transB = 1, alpha = 0.5>(state, matrix, gain)
                seen = Relu(next)
            }
        >(two, , chosen)
    }"""
    path = written(text, filters=(4, 2, 3, 3), table=(30, 4), gain=(4,), matrix=(4, 4))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.data", size_threshold=300)
    return path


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
