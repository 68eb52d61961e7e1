"""Real models, with their real weights."""

import pytest
import torch

import neuronscope

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    "arguments",
    [
        ["google-bert/bert-base-uncased", "--seq", 128, "--instance", "inf2.xlarge"],
        ["openai-community/gpt2", "--prompt", "The quick brown fox jumps", "--seq", 16],
        ["google-t5/t5-small", "--prompt", "translate English to German: Good morning"],
        ["microsoft/resnet-50"],
        ["openai/whisper-tiny", "--seq", 4],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_real_run_matches_eager_and_shape_only_matches_it(cli, arguments):
    real, shapes = (cli("run", *arguments, flag, "--json").json() for flag in ("--no-shape-only", "--shape-only"))
    outcome = real["notes"][-1]

    assert "equal eager" in outcome or float(outcome.rstrip(".").split()[-1]) < 1e-4
    assert real["summary"]["unmodelled_ops"] == []
    assert (real["summary"], real["ops"]) == (shapes["summary"], shapes["ops"])


def test_shape_only_downloads_no_weights(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    cli("run", "distilbert/distilgpt2", "--shape-only", "--json")

    assert {path.name for path in tmp_path.glob("hub/*/snapshots/*/*")} == {"config.json"}


def test_a_padded_sentence_after_an_unpadded_example():
    import transformers

    name = "google-bert/bert-base-uncased"
    model, tokenize = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    full, padded = (
        tokenize(text, padding="max_length", max_length=6, return_tensors="pt")
        for text in ("one two three four", "five")
    )

    output = neuronscope.trace(model, full)(**padded)

    torch.testing.assert_close(output.last_hidden_state, model(**padded).last_hidden_state, atol=1e-4, rtol=1e-4)


def test_a_misspelt_model_offers_the_nearest(cli):
    assert "Did you mean google-bert/bert-base-uncased" in cli("run", "google-bert/bert-base-uncasd", status=2).err
