"""Find the signature of an operator that PyTorch's profiler recorded. Signatures are declared in `runtime.ops`."""

from neuronscope.runtime.ops import operator_named
from neuronscope.runtime.ops.signature import Signature


def applied_op(op: str) -> str:
    """Return the operator that a `_foreach_` operator applies to each tensor of its lists. Others are unchanged."""
    return op.replace("._foreach_", ".")


def signature_of(op: str) -> Signature | None:
    """Return how to rebuild a recorded call of the operator, or None if such calls cannot be counted."""
    return operator_named(applied_op(op)).signature
