"""An exported model computes what onnxruntime does, and costs what its PyTorch original does."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

import neuronscope
from helpers import Calls, graph_of, op_names, tables_of
from neuronscope.runtime.frontends.pytorch.call import capture
from onnx_files import built, exported, onnxruntime_results
from zoo import CONFIGS, PLAIN

ATTENTION = "aten.scaled_dot_product_attention"


def checked_tables(original, inputs, *, opset=14, **options):
    """Return the tables of a model and of its export, whose compiled program must give onnxruntime's outputs."""
    path = exported(original.eval(), inputs, opset=opset)
    model = built(path)
    results = neuronscope.trace(model.model, model.kwargs, **options)(**inputs)
    torch.testing.assert_close(results, onnxruntime_results(path, inputs), rtol=1e-4, atol=1e-5)
    graphs = graph_of(original, *inputs.values()), capture(model.model, (), inputs, shape_only=True).graph
    return [tables_of(graph, **options) for graph in graphs]


@pytest.mark.parametrize(("name", "tp"), [("resnet", 1), ("vit", 1), ("gpt2", 2)])
def test_an_architecture(name, tp):
    architecture, fields = CONFIGS[name]
    network = getattr(transformers, architecture)(transformers.AutoConfig.for_model(name, use_cache=False, **fields))
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32)}
    if name == "gpt2":
        inputs = {
            "input_ids": torch.randint(100, (2, 12)),
            "attention_mask": torch.ones(2, 12, dtype=torch.long).tril(9),
        }
    original = Calls(lambda self, *tensors: self.network(**dict(zip(inputs, tensors, strict=True)))[0], network=network)
    before, after = checked_tables(original, inputs, tp=tp)

    assert after.summary.model_flops == before.summary.model_flops
    assert op_names(after).count(ATTENTION) == op_names(before).count(ATTENTION)
    assert set(after.ops.query("model_flops > 0")["module"]) >= set(before.ops.query("op == @ATTENTION")["module"])


@pytest.mark.parametrize("is_causal", [False, True])
def test_spelled_out_attention_and_norms_take_the_time_of_the_built_in_ones(is_causal):
    def forward(self, x):
        x = nn.functional.gelu(self.norm(x))
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal)

    before, after = checked_tables(Calls(forward, norm=nn.LayerNorm(16)), {"x": torch.randn(1, 2, 600, 16)})

    assert "aten.layer_norm" not in op_names(after)
    assert after.summary.device_time_s == before.summary.device_time_s


def test_attention_whose_scores_are_returned_is_not_fused():
    def forward(self, x):
        shares = (x @ x.transpose(1, 2)).softmax(-1)
        return shares @ x, shares

    _, after = checked_tables(Calls(forward), {"x": torch.randn(2, 5, 3)})

    assert ATTENTION not in op_names(after)


@pytest.mark.parametrize(("shape", "is_fused"), [((1, 2, 4, 6), True), ((1, 2, 6, 4), False)])
def test_scores_may_be_reshaped_if_the_softmax_sees_their_rows(shape, is_fused):
    def forward(self, query, key):
        scores = (query @ key.transpose(1, 2)).reshape(2, 4, 1, 6).squeeze(2).reshape(shape)
        return (scores * 0.5).softmax(-1).unsqueeze(-1).reshape(2, 4, 6) @ key

    _, after = checked_tables(Calls(forward), {"query": torch.randn(2, 4, 3), "key": torch.randn(2, 6, 3)})

    assert (ATTENTION in op_names(after)) == is_fused


def test_a_mask_as_tf2onnx_writes_it_is_recognised():
    def forward(self, x):
        kept = x[..., 0].unsqueeze(1) > -1
        return (kept.float() * (x @ x.transpose(1, 2)) + (~kept).float() * -1e9).softmax(-1) @ x

    _, after = checked_tables(Calls(forward), {"x": torch.randn(2, 9, 3)})

    assert ATTENTION in op_names(after)


@pytest.mark.parametrize("name", ["unet", "lstm", "gru"])
def test_other_layers(name):
    make, shape = PLAIN[name]
    before, after = checked_tables(make(), {"x": torch.randn(shape)}, opset=18)

    assert after.summary.model_flops == before.summary.model_flops


@pytest.mark.hub
def test_a_published_file(cli):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = built(path, batch=2, seq=9)
    compiled = neuronscope.trace(model.model, model.kwargs)
    inputs = model.kwargs | {"attention_mask": torch.ones(2, 9, dtype=torch.long).tril(7)}
    with neuronscope.profile() as run:
        results = compiled(**inputs)

    torch.testing.assert_close(results, onnxruntime_results(path, inputs), rtol=1e-4, atol=1e-4)
    # Each of six layers has four square projections, an MLP four times as wide, and two matmuls of attention.
    assert run.summary.model_flops == 6 * 2 * (2 * 9) * (12 * 384 * 384 + 2 * 9 * 384)
