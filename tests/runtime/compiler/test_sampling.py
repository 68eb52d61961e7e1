import pytest
import torch
from torch import nn

import neuronscope
from neuronscope.traces.errors import InputError
from zoo import write_config, write_model


class Head(nn.Module):
    """A head whose 101 logits do not divide among the ranks, with a soft cap and a bias after it."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 101, bias=False)
        self.register_buffer("bias", torch.randn(1, 101) - 9)

    def forward(self, hidden):
        return {"logits": ((self.head(hidden) / 3).tanh() * 3 + self.bias)[:, 1:]}


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_the_device_chooses_the_most_likely_token_and_gathers_one_pair_from_each_rank(tp):
    torch.manual_seed(0)
    model, hidden = Head(), 5 * torch.randn(30, 3, 16)
    compiled = neuronscope.trace(model, hidden, sampling="device", tp=tp, instance="trn1.32xlarge")
    gathers = [node for node in compiled._first.program.graph.nodes if node.op == "neuronscope.all_gather"]

    assert compiled(hidden).token_ids.equal(model(hidden)["logits"].argmax(-1))
    assert [node.output.shape for node in gathers] == ([] if tp == 1 else [(30, 2, 2 * tp)])


def test_a_model_without_logits_is_refused():
    with pytest.raises(InputError, match="an output named logits"):
        neuronscope.trace(nn.Linear(4, 4), torch.ones(1, 4), sampling="device")


def test_a_run_checks_the_ids_and_advice_offers_them(cli, tmp_path):
    decode = "--phase", "decode", "--context", 8
    small = write_model(tmp_path / "small", "llama")
    text = cli("run", small, *decode, "--batch", 3, "--tp", 2, "--sampling", "device", "--no-advice", "--json").out
    assert "the chosen token is eager PyTorch's in 3 of 3" in text

    wide = write_config(tmp_path / "wide", "llama", vocab_size=128_000, num_hidden_layers=1)
    findings = cli("run", wide, *decode, "--batch", 64, "--json").json()["findings"]
    assert findings[0]["change"] == "--sampling device"
