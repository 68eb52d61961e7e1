"""The Python blocks and `neuron-profile` commands of each page run, in order.

Tiny models with random weights stand in for those of the Hub, which other tests download.
"""

import re
import shlex
import shutil
import webbrowser
from pathlib import Path

import pytest
import tokenizers
import transformers
import typer

from helpers import ROOT
from measurements import aws_summary
from neuronscope.viewer.cli.main import app
from neuronscope.viewer.top.main import app as top_app
from zoo import write_config, write_model

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
# The first takes over a minute, and the others build C++ or time this machine. Each has a test of its own.
TESTED_ELSEWHERE = re.compile(
    r"validate *(#|$)|model.py:custom|custom.nstrace|custom_op.load|--measure-host|inspect .*_net.py"
)


def steps_of(text):
    for language, block in re.findall(r"^```(python|sh|console)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        commands = re.findall(r"^(?:\$ )?(neuron-profile .*)", block.replace("\\\n", " "), re.MULTILINE)
        yield from (
            step for step in ([block] if language == "python" else commands) if not TESTED_ELSEWHERE.search(step)
        )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + code): code for code in range(95)}, []))
    write_model(folder / "dslim/bert-base-NER", "bert", max_position_embeddings=128)
    for name in "openai-community/gpt2", "distilbert/distilgpt2":
        write_model(folder / name, "gpt2", n_layer=3, n_positions=128)
        transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder / name)
    for name in (
        "meta-llama/Llama-3.1-70B",
        "meta-llama/Llama-3.1-8B",
        "meta-llama/Llama-3.2-1B",
        "llama-3-70b",
        "llama-3-1b",
    ):
        write_config(folder / name, "llama", num_hidden_layers=1, max_position_embeddings=2**14)
    return folder


@pytest.fixture
def _files_that_the_pages_assume(models, cli, monkeypatch):
    monkeypatch.setattr(webbrowser, "open", lambda _: True)
    for folder in (*models.iterdir(), ROOT / "examples"):
        Path(folder.name).symlink_to(folder)
    for name in "old", "demo", "estimate":
        shutil.copy(ROOT / "tests/fixtures/format-1/run.nstrace", f"{name}.nstrace")
    shutil.copy(ROOT / "examples/devices/cpu.toml", "host.toml")
    Path("mine.csv").write_text("args,measured_ms\ndslim/bert-base-NER,1\n")
    Path("model.py").write_text(next(step for step in steps_of(PAGES["guide.md"].read_text()) if "# model.py" in step))
    aws_summary()


@pytest.mark.usefixtures("_files_that_the_pages_assume")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if any(steps_of(page.read_text()))])
def test_a_page_runs(cli, name):
    for step in steps_of(PAGES[name].read_text()):
        if step.startswith("neuron-profile"):
            # The old trace is that of a smaller model, so the gate must fail.
            cli(*shlex.split(step, comments=True)[1:], status=int("--fail-above" in step))
        elif file := re.match(r"# (\w+\.py)\n", step):
            Path(file[1]).write_text(step)
        else:
            exec(step, {})


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        path = PAGES[name].parent / (target or name)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


def test_every_example_is_run_by_a_page():
    text = "".join(page.read_text() for page in PAGES.values())

    assert [path for path in (ROOT / "examples").rglob("*.py") if str(path.relative_to(ROOT)) not in text] == []


def flags_in(text):
    """Whole flags, so that `--no-fusion` does not count as `--fusion`, nor `--output-file` as `--output`."""
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def test_every_flag_is_in_the_reference_under_one_of_its_spellings():
    commands = [*typer.main.get_command(app).commands.values(), typer.main.get_command(top_app)]
    documented = flags_in(PAGES["reference.md"].read_text() + PAGES["top.md"].read_text())
    spellings = [{*item.opts, *item.secondary_opts} for command in commands for item in command.params]
    flags = [names for names in spellings if min(names).startswith("-")]

    assert len(flags) > 100
    assert [names for names in flags if names.isdisjoint(documented)] == []
