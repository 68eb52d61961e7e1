"""Real architectures: captured whole, the same with and without weights, and computing what eager PyTorch does."""

import pytest
import torch

import neuronscope
from helpers import graph_of, tables_of
from neuronscope.runtime.frontends.models.loader import capture_source, find_source
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch import trees
from zoo import CONFIGS, PLAIN, write_model


def source_of(folder, name, **request):
    return find_source(
        Request(model=str(write_model(folder, name)), batch=2, seq=64 if name == "wav2vec2" else 12, **request)
    )


def assert_same_outputs(given, expected, **tolerance):
    (given_tensors, given_tree), (tensors, tree) = trees.flatten(given, {}), trees.flatten(expected, {})
    assert type(given) is type(expected)
    assert given_tree == tree
    torch.testing.assert_close(given_tensors, tensors, **tolerance)


def other_inputs(kwargs):
    def change(value):
        if not isinstance(value, torch.Tensor):
            return value
        return torch.randn_like(value) if value.is_floating_point() else torch.where(value > 2, value + 7, value)

    return {name: change(value) for name, value in kwargs.items()}


@pytest.mark.parametrize("name", CONFIGS)
def test_shape_only_gives_the_same_graph_with_every_operator_modelled(tmp_path, name):
    source = source_of(tmp_path, name)

    real, shapes = (capture_source(source, shape_only=shape_only) for shape_only in (False, True))

    assert shapes.values is None
    assert shapes.graph.nodes == real.graph.nodes
    assert tables_of(shapes.graph).summary == tables_of(real.graph).summary
    assert tables_of(real.graph).summary.unmodelled_ops == []


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("attention", ["flash", "materialized"])
def test_the_compiled_model_equals_eager_on_other_inputs(tmp_path, name, attention):
    built = source_of(tmp_path, name).build(shape_only=False)
    neuronscope.trace(built.model, built.kwargs, attention=attention).save("model.nsprog")
    inputs = other_inputs(built.kwargs)

    with torch.no_grad():
        expected = built.model(**inputs)

    assert_same_outputs(
        neuronscope.trace(built.model, built.kwargs, attention=attention)(**inputs), expected, atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(neuronscope.load_program("model.nsprog")(**inputs)[0], expected[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["bert", "gpt2", "resnet", "llama", "mixtral", "t5"])
@pytest.mark.parametrize("auto_cast", ["matmult", "all"])
def test_casting_changes_the_outputs_only_by_rounding(tmp_path, name, auto_cast):
    built = source_of(tmp_path, name).build(shape_only=False)

    given = neuronscope.trace(built.model, built.kwargs, auto_cast=auto_cast)(**built.kwargs).logits
    expected = built.model(**built.kwargs).logits

    assert given.dtype == torch.float32
    assert 0 < (given - expected).norm() / expected.norm() < 0.03


@pytest.mark.parametrize("name", PLAIN)
def test_plain_pytorch_models(name):
    build, shape = PLAIN[name]
    model, example, other = build().eval(), torch.randn(shape), torch.randn(shape)
    with torch.device("meta"):
        weightless = build().eval()

    tables = tables_of(graph_of(model, example))

    assert tables.summary.unmodelled_ops == []
    assert tables_of(graph_of(weightless, example)).ops.equals(tables.ops)
    assert_same_outputs(neuronscope.trace(model, example)(other), model(other), atol=1e-5, rtol=1e-4)
