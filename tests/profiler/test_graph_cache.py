"""The cache of captured graphs saves work, and never changes a result."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

from neuronscope.profiler.running.cache_folder import CacheFolder, configured_folder
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.runtime.frontends.models import fingerprint, loader
from neuronscope.runtime.frontends.models.fingerprint import fingerprint_of
from neuronscope.runtime.frontends.models.request import Request
from zoo import write_config

ROUNDS = 20 * int(os.environ.get("FUZZ_ROUNDS", 12))
QUICK = ["--no-advice", "--json"]


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    monkeypatch.setenv("NEURONSCOPE_CACHE_DIR", "graphs")
    write_config(Path("tiny"), "llama", num_hidden_layers=1)
    return configured_folder()


@pytest.fixture
def builds(monkeypatch):
    """This lists each model that was built."""
    built = []
    find_source = loader.find_source
    monkeypatch.setattr(loader, "find_source", lambda request: built.append(request.model) or find_source(request))
    return built


def test_a_repeat_gives_the_same_and_imports_neither_library(cli):
    arguments = ["run", "tiny", "--phase", "prefill", "--html", "report.html", "--json"]
    first = cli(*arguments).json()
    command = [sys.executable, "-X", "importtime", "-c", "from neuronscope.viewer.cli.main import main; main()"]
    repeat = subprocess.run([*command, *arguments], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in repeat.stderr.splitlines()}

    assert json.loads(repeat.stdout) == first
    assert "msgspec" in imported
    assert not imported & {"torch", "transformers"}


def test_the_compilers_options_share_a_graph_and_the_models_do_not(cli, builds):
    cli("run", "tiny", *QUICK)
    other = ["--tp", 2, "--quantize", "int8", "--instance", "trn1.2xlarge", "--batch", 1, "--shape-only"]
    cached = cli("run", "tiny", *other, *QUICK).json()
    assert len(builds) == 1
    assert cached["ops"] == cli("run", "tiny", *other, "--no-cache", *QUICK).json()["ops"]

    changes = ["--batch 2", "--batch 2 --microbatches 2", "--seq 5", "--dtype bf16", "--phase decode"]
    for count, change in enumerate([*changes, "--phase decode --context 9"], start=3):
        cli("run", "tiny", *change.split(), *QUICK)
        assert len(builds) == count, change


def test_a_fingerprint_follows_what_a_capture_reads():
    def weights(dtype, value):
        safetensors.torch.save_file({"w": torch.full([2], value, dtype=dtype)}, "tiny/model.safetensors")

    def digests():
        return [fingerprint_of(Request(model=name)).digest for name in ("tiny", "tuned")]

    Path("tuned").mkdir()
    Path("tuned/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "tiny"}))
    seen = digests()
    for change in (
        lambda: write_config(Path("tiny"), "llama", num_hidden_layers=2),
        lambda: Path("tiny/hf_quant_config.json").write_text("{}"),
        lambda: Path("tiny/tokenizer.json").write_text("{}"),
        lambda: weights(torch.float32, 0),
        lambda: weights(torch.float16, 0),
    ):
        change()
        seen += digests()
    assert len(set(seen)) == 2 * 6

    weights(torch.float16, 1)
    Path("tiny/tiny.html").write_text("A report")
    assert digests() == seen[-2:]


def test_the_codes_digest_follows_packages_their_sources_and_their_settings(monkeypatch):
    Path("site/edited").mkdir(parents=True)
    Path("site/edited/__init__.py").write_text("")
    monkeypatch.syspath_prepend(Path("site").resolve())
    monkeypatch.setattr(fingerprint, "_MODEL_CODE", {"edited": ""})
    digest = fingerprint.code_digest.__wrapped__
    seen = {digest(), digest()}
    for change in (
        lambda: Path("site/edited/__init__.py").write_text("layers = 3"),
        lambda: Path("site/kernels-1.0.dist-info").mkdir(),
        lambda: monkeypatch.setenv("USE_HUB_KERNELS", "0"),
    ):
        change()
        seen.add(digest())

    assert len(seen) == 4


def test_a_model_that_is_edited_while_it_is_captured_is_not_stored(cli, folder, monkeypatch):
    find_source = loader.find_source

    def edit_first(request):
        write_config(Path("tiny"), "llama", num_hidden_layers=2)
        return find_source(request)

    monkeypatch.setattr(loader, "find_source", edit_first)
    cli("run", "tiny", *QUICK)

    assert folder.entries() == []


def test_nothing_is_stored_of_unknown_code_or_with_the_cache_off(cli, folder, monkeypatch):
    Path("own.py").write_text("import torch\ndef build(): return torch.nn.ReLU(), torch.ones(2)")
    cli("run", "own.py:build", "--shape-only", *QUICK)
    cli("run", "tiny", "--trust-remote-code", *QUICK)
    cli("run", "tiny", "--no-cache", *QUICK)
    GraphLoader().load(Request(model="tiny"), 1)
    monkeypatch.setenv("NEURONSCOPE_CACHE_MIB", "0")
    cli("run", "tiny", *QUICK)

    assert not folder.path.exists()
    monkeypatch.setenv("NEURONSCOPE_CACHE_MIB", "1GB")
    assert "takes a whole number of MiB" in cli("run", "tiny", status=2).err


def test_a_damaged_or_unwritable_cache_changes_nothing(cli, folder, builds, monkeypatch):
    first = cli("run", "tiny", *QUICK).json()
    for entry in folder.entries():
        entry.path.write_bytes(entry.path.read_bytes()[:-1])
    assert [cli("run", "tiny", *QUICK).json() for _ in range(2)] == [first, first]
    assert len(builds) == 2  # The damaged entries were replaced.

    monkeypatch.setenv("NEURONSCOPE_CACHE_DIR", "tiny/config.json/graphs")
    assert cli("run", "tiny", *QUICK).json() == first


def test_seeded_damage_to_an_entry_is_always_seen(folder):
    rng = random.Random(0)
    folder.write(b"key", rng.randbytes(200))
    (entry,) = folder.entries()
    whole = entry.path.read_bytes()
    for _ in range(ROUNDS):
        at = rng.randrange(len(whole))
        flipped = bytes([whole[at] ^ 1 << rng.randrange(8)])
        middle, resume = rng.choice([(b"", len(whole)), (flipped, at + 1), (b"", at + 9), (rng.randbytes(3), at)])
        entry.path.write_bytes(whole[:at] + middle + whole[resume:])
        assert folder.read(b"key") is None


def test_only_a_plain_file_that_is_ours_alone_is_trusted(folder, monkeypatch):
    folder.write(b"key", b"graph")
    (entry,) = folder.entries()
    assert folder.read(b"key") == b"graph"
    entry.path.chmod(0o664)
    assert folder.read(b"key") is None

    entry.path.chmod(0o600)
    kept = entry.path.rename("kept")
    for make in (lambda: entry.path.symlink_to(kept.resolve()), lambda: os.mkfifo(entry.path)):
        make()
        assert folder.read(b"key") is None
        entry.path.unlink()

    folder.write(b"other", b"another graph")
    folder.entries()[0].path.rename(entry.path)
    assert folder.read(b"key") is None

    another_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: another_user)
    folder.write(b"key", b"graph")  # Its file still belongs to the real user.
    assert (folder.read(b"key"), folder.entries()) == (None, [])


def test_the_least_recently_used_entries_make_room():
    folder = CacheFolder(Path("small"), limit_bytes=2500)
    content = random.Random(0).randbytes(1000)
    for key in b"first", b"second":
        folder.write(key, content)
    for age, entry in enumerate(folder.entries()):
        os.utime(entry.path, (age, age))
    folder.read(b"first")
    folder.write(b"third", content)
    folder.write(b"too large", random.Random(0).randbytes(2500))

    kept = [key for key in (b"first", b"second", b"third", b"too large") if folder.read(key)]
    assert kept == [b"first", b"third"]


def test_writers_and_readers_at_once_see_whole_entries_or_none():
    folder = CacheFolder(Path("busy"), limit_bytes=25_000)
    contents = [random.Random(seed).randbytes(10_000) for seed in range(4)]

    def write_and_read(turn):
        folder.write(b"%d" % (turn % 4), contents[turn % 4])
        return folder.read(b"%d" % (turn // 2 % 4)) in (None, contents[turn // 2 % 4])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(200)))


def test_the_command_shows_the_cache_and_clears_only_its_entries(cli, folder, monkeypatch):
    folder.write(b"key", b"")  # It has a checksum of 32 bytes, and 8 of zlib's own.
    (folder.path / "notes.txt").write_text("Mine")
    assert cli("cache").out == f"{folder.path} holds 40 B of graphs, and may hold 256 MiB.\n"
    cli("cache", "--clear")
    assert [path.name for path in folder.path.iterdir()] == ["notes.txt"]

    monkeypatch.delenv("NEURONSCOPE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.cwd()))
    assert configured_folder().path == Path.cwd() / "neuronscope"
