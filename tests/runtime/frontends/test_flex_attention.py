"""`flex_attention` is one fused operator, which computes what eager PyTorch does and skips the hidden blocks."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import neuronscope
from helpers import Calls, graph_of, meta, only_row, profiled, tables_of
from neuronscope.profiler.generation.loading import load
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import CaptureError, InputError
from zoo import write_config

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:_compile flag")
FLEX = "neuronscope.flex_attention"


@pytest.fixture(autouse=True)
def _without_compiling():
    """The reference is eager PyTorch, which needs no compiler."""
    with torch.compiler.set_stance("force_eager"):
        yield


class Attention(nn.Module):
    """Four query heads share two KV heads. Scores are capped, biased by head and masked by document."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(12, 32), nn.Linear(12, 16), nn.Linear(12, 16)
        self.out = nn.Linear(32, 12)
        self.slopes = nn.Parameter(torch.rand(4))
        self.bias = nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, x, documents):
        def score_mod(score, sample, head, query, key):
            return 2 * torch.tanh(score / 2) - self.slopes[head] * (query - key).abs() + self.bias[head][query, key]

        def mask_mod(sample, head, query, key):
            return (documents[sample, query] == documents[sample, key]) & (query > key)

        heads = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        mask = create_block_mask(mask_mod, 2, None, 6, 6, device="cpu")
        mixed = flex_attention(*heads, score_mod, mask, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def example():
    return torch.randn(2, 6, 12), torch.randint(2, (2, 6))


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_a_stored_program_equals_eager_on_other_inputs(tp):
    model, other = Attention(), example()
    neuronscope.trace(model, example(), instance="trn1.32xlarge", tp=tp).save("flex.nsprog")

    with torch.no_grad():
        torch.testing.assert_close(neuronscope.load_program("flex.nsprog")(*other), model(*other))


def test_it_is_split_by_heads_and_is_the_same_without_weights():
    model, inputs = Attention(), example()
    graph = graph_of(model, *inputs, shape_only=True)

    assert graph.nodes == graph_of(model, *inputs).nodes
    assert only_row(tables_of(graph, tp=2), FLEX).model_flops == 4 * 2 * (4 // 2) * 6 * 6 * 8


def test_the_log_sum_exp_is_that_of_eager():
    model = Calls(lambda _, x: flex_attention(x, x, x, return_aux=AuxRequest(lse=True))[1].lse)
    x = torch.randn(1, 2, 5, 8)

    torch.testing.assert_close(neuronscope.trace(model, x)(x), model(x))


def test_hidden_blocks_save_their_share_of_the_work():
    def tables_with(mask):
        model = Calls(lambda _, x: torch.compile(flex_attention, backend="eager")(x, x, x, block_mask=mask))
        return profiled(model, meta(1, 8, 1024, 64))

    diagonal = create_block_mask(lambda _b, _h, query, key: query // 256 == key // 256, 1, 1, 1024, 1024, "cpu")
    dense, sparse = tables_with(None), tables_with(diagonal)

    assert dense.summary.model_flops == 4 * 8 * 1024 * 1024 * 64
    assert sparse.summary.model_flops == 4 * 8 * 1024 * 256 * 64
    assert only_row(sparse, FLEX).time_ns < only_row(dense, FLEX).time_ns / 2


def test_a_score_mod_that_branches_in_python_is_refused():
    model = Calls(lambda _, x: flex_attention(x, x, x, lambda score, _b, head, _q, _k: score if head else -score))

    with pytest.raises(CaptureError, match="Write it with element-wise operators"):
        graph_of(model, torch.randn(1, 2, 4, 8))


def test_the_implementation_in_transformers_equals_its_eager_one(tmp_path):
    folder = write_config(tmp_path, "gemma2", sliding_window=3, initializer_range=0.3, attn_logit_softcapping=2.0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    inputs = {"input_ids": torch.randint(3, 100, (2, 6)), "use_cache": False}
    model.set_attn_implementation("eager")
    expected = model(**inputs).last_hidden_state
    model.set_attn_implementation("flex_attention")

    torch.testing.assert_close(neuronscope.trace(model, inputs, tp=2)(**inputs)[0], expected, atol=1e-4, rtol=1e-4)


def test_generate_refuses_it_in_place_of_giving_wrong_tokens(tmp_path):
    folder = write_config(tmp_path, "llama", attn_implementation="flex_attention")

    with pytest.raises(InputError, match="Remove attn_implementation"):
        load(Request(model=str(folder)), None, 4)
