"""Run the operator cases that the onnx package ships, and count those whose outputs match the expected ones.

Each case is read as a file would be, captured, compiled and executed.
Name cases by patterns to run only those: `python scripts/onnx_cases.py 'test_resize*'`.
"""

import sys
import warnings
from collections import Counter, defaultdict
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.backend.test.case.node import collect_testcases

import neuronscope
from neuronscope.runtime.frontends.onnx.module import OnnxModule
from neuronscope.runtime.frontends.onnx.reading import parse_onnx
from neuronscope.runtime.frontends.onnx.stored import TORCH_TYPES, from_numpy
from neuronscope.runtime.frontends.onnx.support import check_supported
from neuronscope.traces.errors import NeuronscopeError

RANDOM = ("test_bernoulli*", "test_training_dropout", "test_training_dropout_[dm]*")
"""These cases expect the very numbers that NumPy's generator draws."""


def as_tensor(value):
    if isinstance(value, list):
        return [as_tensor(item) for item in value]
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    return from_numpy(array, TORCH_TYPES[onnx.helper.np_dtype_to_tensor_dtype(array.dtype)])


def matches(result, expected, case):
    if isinstance(expected, list):
        pairs = zip(result, expected, strict=False)
        return len(result) == len(expected) and all(matches(*pair, case) for pair in pairs)
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return result.equal(expected)
    # This is the tolerance of onnx's own runner, which allows BF16 two units in its last place.
    rtol = max(case.rtol, 2**-6) if expected.dtype == torch.bfloat16 else case.rtol
    return torch.allclose(result.double(), expected.double(), rtol, case.atol, equal_nan=True)


def outcome_of(case):
    """Return "pass", "refused" or "differs", with what there is to say about it."""
    try:
        model = parse_onnx(case.model.SerializeToString(), Path("case.onnx"))
        check_supported(model)
        for given, expected in case.data_sets:
            inputs = dict(zip(model.graph.inputs, map(as_tensor, given), strict=True))
            results = neuronscope.trace(OnnxModule(model, shape_only=False).eval(), inputs)(**inputs)
            for (name, result), wanted in zip(results.items(), map(as_tensor, expected), strict=True):
                if not matches(result, wanted, case):
                    return "differs", describe_difference(name, result, wanted)
    except NeuronscopeError as error:
        return "refused", str(error)
    return "pass", ""


def describe_difference(name, result, expected):
    if isinstance(result, list) or (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return f"'{name}' has another shape or type"
    return f"'{name}' ({result.dtype}) is off by {(result.double() - expected.double()).abs().max():.2g}"


def main(patterns):
    warnings.simplefilter("ignore")
    cases = [case for case in collect_testcases(None) if any(fnmatch(case.name, pattern) for pattern in patterns)]
    counts = Counter()
    reasons = defaultdict(list)
    for case in cases:
        is_random = any(fnmatch(case.name, pattern) for pattern in RANDOM)
        outcome, reason = ("random", "") if is_random else outcome_of(case)
        counts[outcome] += 1
        if reason:
            reasons[outcome, reason].append(case.name)
    for (outcome, reason), names in sorted(reasons.items()):
        print(f"{outcome}: {names[0]} ({len(names)} like it): {reason[:260]}")
    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    print(f"Of {len(cases):,} cases in onnx {onnx.__version__}: {summary}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
