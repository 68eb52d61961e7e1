"""onnxruntime's own operators, against onnxruntime. `scripts/onnx_cases.py` checks those of ONNX."""

import numpy as np
import pytest
import torch

import neuronscope
from onnx_files import built, onnxruntime_results, written

_generator = np.random.default_rng(1)
CONSTANTS = {
    "vector": (32,),
    "wide_vector": (96,),
    "wide": (32, 96),
    "table": (30, 32),
    "past": (2, 2, 3, 16),
    "row_of_past": (1, 1, 3, 16),
    "cosines": (20, 8),
    "sines": (20, 8),
    "packed": _generator.integers(256, size=(6, 2, 8), dtype=np.uint8),
    "zeros": _generator.integers(256, size=6, dtype=np.uint8),
    "scales": (12,),
    "lengths": np.int32([5, 3]),
    "mask": np.int32([[1, 1, 1, 0, 1], [1, 1, 0, 0, 0]]),
    "ids": _generator.integers(30, size=(2, 5), dtype=np.int32),
    "start": np.int64([3]),
    "second": np.int64([1]),
    "ends": np.int32([4, 4]),
    "five": np.int32(5),
    "end": np.int32([7]),
    "eight": np.int32(8),
}
ONE_SAMPLE = "first = Slice(x, second, start)\nk, v = Split<axis = 2, num_outputs = 2>(first)\n"
BODIES = [
    "a = @BiasGelu(x, vector)\nb = @FastGelu(a, vector)\nc = @QuickGelu(b)\ny = @Gelu(c)",
    "y = @FusedMatMul<alpha = 0.5, transB = 1>(x, table)",
    "y = @MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, packed, scales)",
    "y = @MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, packed, scales, zeros)",
    'a, "", "", b = @SkipLayerNormalization(x, x, vector, vector, vector)\ny = Add(a, b)',
    'a, "", "", b = @SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, x, vector)\ny = Add(a, b)',
    "a, kept = @EmbedLayerNormalization(ids, mask, table, table, table, vector, vector, mask)\ny = Add(a, x)",
    "y = @RotaryEmbedding(x, start, cosines, sines)",
    "y = @RotaryEmbedding<interleaved = 1, num_heads = 1, rotary_embedding_dim = 16>(x, start, cosines, sines)",
    "y = @Attention<num_heads = 2, scale = 0.01>(x, wide, wide_vector, lengths)",
    "y = @Attention<num_heads = 2, scale = 0.01, unidirectional = 1>(x, wide, wide_vector)",
    "y = @MultiHeadAttention<num_heads = 2>(x, x, x, wide_vector, mask)",
    'y, a, b = @MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, "", "", "", past, past)',
    "a = MatMul(x, wide)\ny, b, c = @GroupQueryAttention<num_heads = 4, kv_num_heads = 1, scale = 0.01, "
    'local_window_size = 2>(a, "", "", "", "", ends, five)',
    ONE_SAMPLE + "y, a, b = @GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1>"
    "(first, k, v, row_of_past, row_of_past, end, eight, cosines, sines)",
]


@pytest.mark.parametrize("body", BODIES)
def test_onnxruntimes_own_operators(body):
    constants = {name: value for name, value in CONSTANTS.items() if name in body}
    path = written(f"(float[2, 5, 32] x) => (y) {{ {body.replace('@', 'com.microsoft.')} }}", **constants)
    model = built(path)
    inputs = {"x": torch.randn(2, 5, 32)}
    results = neuronscope.trace(model.model, model.kwargs)(**inputs)

    torch.testing.assert_close(results, onnxruntime_results(path, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_packed_weights_stay_narrow(cli, name, dtype):
    node = "y = com.microsoft.MatMulNBits<K = 64, N = 6, bits = 4, block_size = 32>(x, packed, scales)"
    path = written(
        f"({name}[3, 64] x) => (y) {{ {node} }}", packed=np.ones((6, 2, 16), np.uint8), scales=np.ones(12, dtype)
    )
    summary = cli("run", path, "--json", "--no-advice").json()["summary"]

    assert summary["weight_bytes"] == 6 * 64 // 2 + 12 * dtype().itemsize
    assert summary["model_flops"] == 2 * 3 * 64 * 6
