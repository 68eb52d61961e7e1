"""Join attention that an export spelled out into `scaled_dot_product_attention`.

Every node runs as it is written, and beside each result is noted what part of attention it is. At the second matmul,
the fused operator is called on the queries, keys and values themselves. Nothing reads the spelled-out results any
more, so the compiler drops them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from neuronscope.runtime.frontends.onnx.graph import SHAPE_READERS, Graph, Node
from neuronscope.runtime.frontends.onnx.known import is_scalar, number
from neuronscope.runtime.frontends.pytorch.recorder import not_recording

HIDING_SCORE = -1e4
"""Models hide a key by adding this to its score, or anything lower."""
MAX_CHECKED_MASK_ELEMENTS = 2**28
"""A fixed mask is computed to see whether it is causal. This is enough for 16,384 tokens."""
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_UNCHANGING = ("Cast", "CastLike", "Identity")


class _Factor(NamedTuple):
    """A value that equals `tensor * scale`, but for how its batch axes are divided."""

    tensor: Tensor
    scale: float = 1.0


class _Mask(NamedTuple):
    """A tensor that is added to the scores or, if it has a `fill`, says where that replaces them."""

    name: str
    tensor: Tensor
    batch_shape: tuple[int, ...]
    """The scores had these batch axes when the mask was applied."""
    fill: float | None = None
    keeps_where_true: bool = True


@dataclass(frozen=True)
class _Scores:
    query: Tensor
    key: Tensor
    scale: float
    masks: tuple[_Mask, ...] = ()
    is_normalized: bool = False

    def has_matrices_like(self, tensor: Tensor) -> bool:
        """Reshapes keep the scores in order, but what is done to them must see a row for each query."""
        return tensor.shape[-2:] == (self.query.shape[-2], self.key.shape[-2])


class AttentionFinder:
    """Follows the nodes of one run of one graph."""

    def __init__(self, graph: Graph, fixed_value: Callable[[str], Tensor | None]) -> None:
        """`fixed_value` computes a named value if no input can change it."""
        self._graph = graph
        self._fixed_value = cache(fixed_value)
        self._factors: dict[str, _Factor] = {}
        self._scores: dict[str, _Scores] = {}

    def after(self, node: Node, operands: list[Any], result: Any) -> Any:
        """Take note of a node that has run. Return its first result, or that of fused attention in its place."""
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.dim() < 2:
            return result
        output = node.outputs[0]
        position = next((at for at, name in enumerate(node.inputs) if name in self._scores), None)
        if position is None:
            factors = [self._factors.pop(name, None) for name in node.inputs]
            if node.op == "MatMul":
                self._note(output, _product(operands, factors, result))
            elif self._has_one_reader(output) and (factor := _factor(node, operands, factors, result)):
                self._factors[output] = factor
            return result
        scores = self._scores.pop(node.inputs[position])
        if not scores.is_normalized:
            self._note(output, self._before_softmax(scores, node, operands, position, result))
        elif node.op == "MatMul" and position == 0 and scores.has_matrices_like(operands[0]):
            return self._fused(scores, operands[1], result)
        elif _leaves_unchanged(node, operands, position, result) or self._only_zeroes_nan(node, operands):
            self._note(output, scores)
        return result

    def _note(self, name: str, scores: _Scores | None) -> None:
        if scores is not None and self._has_one_reader(name):
            self._scores[name] = scores

    def _has_one_reader(self, name: str) -> bool:
        """Scores that anything else reads must be stored, so their attention cannot be fused."""
        readers = [node for node in self._graph.readers.get(name, []) if node.op not in (*SHAPE_READERS, "IsNaN")]
        return len(readers) == 1 and name not in self._graph.outputs

    def _only_zeroes_nan(self, node: Node, operands: list[Any]) -> bool:
        """A row whose keys are all hidden gives NaN, which PyTorch's export turns to zero, as its own kernel does."""
        check = self._graph.producers.get(node.inputs[0])
        if node.op != "Where" or check is None or (check.op, check.inputs) != ("IsNaN", node.inputs[2:]):
            return False
        return is_scalar(operands[1]) and number(operands[1]) == 0

    def _before_softmax(
        self, scores: _Scores, node: Node, operands: list[Any], position: int, result: Tensor
    ) -> _Scores | None:
        if _leaves_unchanged(node, operands, position, result):
            return scores
        if result.shape != operands[position].shape or not scores.has_matrices_like(result):
            return None
        if node.op == "Softmax":
            axis = node.attributes.get("axis", -1 if node.opset >= 13 else 1)
            return replace(scores, is_normalized=True) if axis in (-1, result.dim() - 1) else None
        scale = _scale(node, operands, position)
        if scale is not None and not scores.masks:
            return replace(scores, scale=scores.scale * scale)
        batch_shape = tuple(result.shape[:-2])
        if node.op == "Add":
            mask = _Mask(node.inputs[1 - position], operands[1 - position], batch_shape)
            return replace(scores, masks=(*scores.masks, mask))
        if node.op == "Where" and is_scalar(fill := operands[3 - position]) and number(fill) <= HIDING_SCORE:
            mask = _Mask(node.inputs[0], operands[0], batch_shape, number(fill), keeps_where_true=position == 1)
            return replace(scores, masks=(*scores.masks, mask))
        return None

    def _fused(self, scores: _Scores, value: Tensor, spelled_out: Tensor) -> Tensor:
        query, key = scores.query, scores.key
        batch_shapes = {mask.batch_shape for mask in scores.masks} or {tuple(query.shape[:-2])}
        if len(batch_shapes) > 1 or value.shape[:-2] != spelled_out.shape[:-2] or value.dtype != query.dtype:
            return spelled_out
        (batch_shape,) = batch_shapes
        if prod(value.shape[:-2]) != prod(batch_shape):
            return spelled_out
        query, key, value = (tensor.reshape(*batch_shape, *tensor.shape[-2:]) for tensor in (query, key, value))
        masks = [mask for mask in scores.masks if self._hidden_by(mask, query, key) != "nothing"]
        is_causal = bool(masks) and all(self._hidden_by(mask, query, key) == "the future" for mask in masks)
        added = None if is_causal or not masks else reduce(torch.add, [self._as_addend(mask, query) for mask in masks])
        fused = functional.scaled_dot_product_attention(query, key, value, added, 0.0, is_causal, scale=scores.scale)
        return fused.reshape(spelled_out.shape)

    def _as_addend(self, mask: _Mask, query: Tensor) -> Tensor:
        addend = mask.tensor
        if mask.fill is not None:
            fill = mask.fill if mask.fill == -torch.inf else max(mask.fill, torch.finfo(query.dtype).min)
            kept, hidden = torch.zeros((), dtype=query.dtype), torch.full((), fill, dtype=query.dtype)
            addend = torch.where(addend, kept, hidden) if mask.keeps_where_true else torch.where(addend, hidden, kept)
        matrices: Tensor = torch.atleast_2d(addend.to(query.dtype))
        return matrices

    def _hidden_by(self, mask: _Mask, query: Tensor, key: Tensor) -> str | None:
        """Return "nothing" or "the future" for a mask that hides just that in every call, and None for any other."""
        values = self._fixed_value(mask.name) if mask.tensor.numel() <= MAX_CHECKED_MASK_ELEMENTS else None
        if values is None:
            return None
        with not_recording():
            if mask.fill is None:
                is_kept, is_hidden = values == 0, values <= HIDING_SCORE
            else:
                is_kept, is_hidden = values == mask.keeps_where_true, values != mask.keeps_where_true
            if is_kept.all():
                return "nothing"
            if values.shape[-2:] != (query.shape[-2], key.shape[-2]):
                return None
            is_past = torch.ones(values.shape[-2:], dtype=torch.bool).tril()
            return "the future" if torch.where(is_past, is_kept, is_hidden).all() else None


def _scale(node: Node, operands: list[Any], position: int) -> float | None:
    """Return the number by which a node multiplies the operand at `position`, if that is all that it does."""
    if node.op == "Mul" and is_scalar(operands[1 - position]):
        return float(number(operands[1 - position]))
    if node.op == "Div" and position == 0 and is_scalar(operands[1]) and number(operands[1]):
        return 1 / float(number(operands[1]))
    return None


def _leaves_unchanged(node: Node, operands: list[Any], position: int, result: Tensor) -> bool:
    is_idle_dropout = node.op == "Dropout" and result is operands[0]
    return position == 0 and (node.op in _UNCHANGING or node.op in _RESHAPES or is_idle_dropout)


def _factor(node: Node, operands: list[Any], factors: list[_Factor | None], result: Tensor) -> _Factor | None:
    """Follow the scaling and transposing of queries and keys, so that the fused operator can do without it."""
    for position, operand in enumerate(operands[:2]):
        scale = _scale(node, operands, position)
        if scale is not None and operand.shape == result.shape:
            earlier = factors[position] or _Factor(operand)
            return _Factor(earlier.tensor, earlier.scale * scale)
    if node.op in _RESHAPES and operands[0].shape[-2:] == result.shape[-2:]:
        return factors[0] or _Factor(operands[0])
    last = result.dim() - 1
    if node.op == "Transpose" and factors[0] and node.attributes.get("perm") == [*range(last - 1), last, last - 1]:
        return _Factor(factors[0].tensor.mT, factors[0].scale)
    return None


def _product(operands: list[Any], factors: list[_Factor | None], result: Tensor) -> _Scores | None:
    """Take a matmul with the same batch on both sides for one of queries and keys."""
    if result.dim() < 3 or any(operand.shape[:-2] != result.shape[:-2] for operand in operands):
        return None
    left, right = (factor or _Factor(operand) for factor, operand in zip(factors, operands, strict=True))
    return _Scores(left.tensor, right.tensor.mT, left.scale * right.scale)
