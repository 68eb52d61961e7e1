from pathlib import Path

import pytest
import torch
import transformers

import neuronscope
from neuronscope.profiler.running.step_shapes import bucket_for
from neuronscope.runtime.frontends.models.made_up_inputs import random_tokens
from zoo import write_config, write_model

# With the usual small, tied weights, one token repeats for ever.
LIVELY = {"initializer_range": 0.3, "eos_token_id": None, "tie_word_embeddings": False}


def eager_tokens(model, ids, count):
    settings = {"max_new_tokens": count, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    return model.generate(ids, **settings)[0, ids.shape[1] :].tolist()


@pytest.fixture
def generate(cli):
    return lambda *arguments: cli("generate", *arguments, "--no-advice", "--json").json()


@pytest.mark.parametrize(
    ("name", "seq", "ways"),
    [
        ("llama", 120, ["draft", "lookahead", "tp"]),  # It crosses from one bucket into the next.
        ("gpt2", 44, ["draft", "lookahead"]),  # It ends at the model's last position.
        ("gemma2", 5, ["draft"]),  # It runs past the sliding window.
        ("mixtral", 5, ["lookahead"]),
        ("mamba", 5, []),
    ],
)
def test_every_way_gives_the_tokens_of_eager_greedy_decoding(generate, tmp_path, name, seq, ways):
    folder = write_model(tmp_path / "target", name, **LIVELY)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = eager_tokens(model, random_tokens(model.config, 1, seq), 20)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained("draft")
    flags = {"draft": ["--draft", "draft"], "lookahead": ["--lookahead"], "tp": ["--tp", 2, "--lookahead"]}

    assert len(set(expected)) > 3
    for more in [[], *(flags[way] for way in ways)]:
        assert generate(folder, "--seq", seq, "--max-new-tokens", 20, *more)["token_ids"] == expected, more


def test_a_perfect_draft_settles_all_its_guesses_and_one_more(generate, tmp_path):
    folder = write_model(tmp_path / "m", "llama", **LIVELY)
    result = generate(folder, "--seq", 5, "--max-new-tokens", 13, "--draft", folder, "--speculation-length", 3)

    assert (result["acceptance"], result["is_acceptance_assumed"]) == (1, False)
    assert result["target_passes"] == 1 + 12 // 4
    assert result["draft_passes"] == 1 + 3 + 4 + 4  # From the second round on, it first reads its own last guess.
    assert result["speed_up"] < 1  # The draft is as slow as the target.


def test_the_summary_names_both_models_and_the_best_number_of_guesses(cli, tmp_path):
    large = write_config(tmp_path / "large", "llama", hidden_size=4096, intermediate_size=8192)
    small = write_config(tmp_path / "small", "llama")
    options = "--speculation-length", 1, "--acceptance", "100%", "--seq", 8, "--max-new-tokens", 3, "--no-advice"

    text = " ".join(cli("generate", large, "--draft", small, *options, "--html", "g.html").out.split())

    # Every guess holds and costs little, so the longest speculation that is compared wins.
    for view in text, Path("g.html").read_text():
        assert "large, with the draft " in view
        assert "use --speculation-length 8" in view


def test_the_figures_are_those_of_the_trace(cli, tmp_path):
    folder = write_config(tmp_path / "m", "llama")
    result = cli("generate", folder, "--seq", 126, "--max-new-tokens", 5, "-o", "g.nstrace", "--json").json()
    calls = neuronscope.load("g.nstrace").executions

    assert list(calls["program"]) == [
        "m: prefill of 128",
        *["m: decode, cache of 128"] * 2,
        *["m: decode, cache of 256"] * 2,
    ]
    assert result["token_ids"] is None
    assert (result["ttft_s"], result["target_passes"]) == (calls["latency_s"][0], 5)
    assert result["tpot_s"] == pytest.approx(calls["latency_s"][1:].mean())
    assert result["usd_per_million"] == pytest.approx(0.758 / 3600 * result["tpot_s"] * 1e6)
    assert "to the first token" in cli("view", "g.nstrace", "--output-format", "summary-text").out


def test_an_assumed_acceptance_gives_the_expected_passes_and_moves_matmuls_toward_the_ridge(generate, tmp_path):
    target = write_config(tmp_path / "a", "llama", hidden_size=4096, intermediate_size=8192)
    draft = write_config(tmp_path / "b", "llama")
    result = generate(
        target, "--draft", draft, "--speculation-length", 2, "--acceptance", "50%", "--seq", 8, "--max-new-tokens", 71
    )
    rows = {row["guesses"]: row for row in result["by_guesses"]}

    assert result["target_passes"] == 1 + 70 / (1 + 0.5 + 0.25)
    assert rows[2]["speed_up"] == pytest.approx(result["speed_up"], rel=0.03)
    assert rows[8]["intensity"] == pytest.approx(9 * 2 / 4, rel=0.01)  # Nine tokens use each four-byte weight.


def test_it_stops_at_the_end_of_text(generate, tmp_path):
    tokens = generate(write_model(tmp_path / "m", "llama", **LIVELY), "--seq", 5, "--max-new-tokens", 8)["token_ids"]
    folder = write_model(tmp_path / "m", "llama", **LIVELY | {"eos_token_id": tokens[3]})

    assert generate(folder, "--seq", 5, "--draft", folder)["token_ids"] == tokens[: tokens.index(tokens[3]) + 1]


def test_buckets():
    assert [bucket_for(length, 700) for length in (1, 128, 129, 512, 513, 770)] == [128, 128, 256, 512, 768, 896]


def test_refusals(cli, tmp_path):
    llama, gpt2, mamba, bert = (write_config(tmp_path / name, name) for name in ("llama", "gpt2", "mamba", "bert"))
    other = write_config(tmp_path / "other", "llama", vocab_size=90)
    assumed = ["--acceptance", "0.5"]
    for arguments, cause in [
        ([llama, "--draft", other, *assumed], "another vocabulary"),
        ([gpt2, "--seq", 60, "--max-new-tokens", 5], "more than the 64 positions"),
        ([gpt2, "--seq", 65], "longer than the model allows"),
        ([llama, "--draft", llama], "--acceptance 0.7"),
        ([llama, "--lookahead", "--acceptance", "70"], "from 0 to 1"),
        ([llama, "--lookahead", "--draft", llama], "Choose one"),
        ([mamba, "--lookahead", *assumed], "recurrent state"),
        ([bert], "causal language model"),
        (["model.py:build"], "causal language model"),
    ]:
        assert cause in cli("generate", *arguments, status=2).err


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "draft"), [("openai-community/gpt2", "distilbert/distilgpt2"), ("HuggingFaceTB/SmolLM2-135M",) * 2]
)
def test_real_models(generate, name, draft):
    prompt = "one two three, one two three, one two"
    count = 10
    ids = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")["input_ids"]
    expected = eager_tokens(transformers.AutoModelForCausalLM.from_pretrained(name), ids, count)
    for more in ["--draft", draft], ["--lookahead", "--lookahead-window", 2, "--lookahead-guesses", 2]:
        result = generate(name, "--prompt", prompt, "--max-new-tokens", count, *more)

        assert result["token_ids"] == expected
        assert result["target_passes"] < count
