import pytest
import tokenizers
import transformers

from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.models.tokenizer import find_tokenizer
from zoo import write_config


def with_letters(folder):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return folder


# Without files, transformers makes an empty tokenizer for GPT-2, and raises an error for Llama.
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_model_has_a_tokenizer_only_with_its_files(tmp_path, name):
    folder = write_config(tmp_path / name, name)

    assert find_tokenizer(str(folder), Request()) is None
    assert find_tokenizer(str(with_letters(folder)), Request()).get_vocab()["c"] == 2


def test_a_drafts_broken_tokenizer_is_not_taken_for_none(cli, tmp_path):
    target, draft = (with_letters(write_config(tmp_path / name, "gpt2")) for name in ("target", "draft"))
    (draft / "tokenizer.json").write_text('{"cut short')

    message = cli("generate", target, "--draft", draft, "--seq", 4, "--acceptance", 0.5, status=2).err

    assert f"Cannot load the tokenizer of {draft} (" in message
    assert "Replace its files" in message
