import atexit
import io
import os
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from json import loads
from types import SimpleNamespace

import pytest
import torch

from neuronscope.viewer.cli.main import main

os.environ["NEURONSCOPE_LIVE_DIR"] = _live = tempfile.mkdtemp(prefix="neuronscope-tests-")
atexit.register(shutil.rmtree, _live, ignore_errors=True)
# The user's own cache is never touched. The workers of one run inherit this folder, and share what they capture.
if "neuronscope-test-graphs-" not in os.environ.get("NEURONSCOPE_CACHE_DIR", ""):
    os.environ["NEURONSCOPE_CACHE_DIR"] = _graphs = tempfile.mkdtemp(prefix="neuronscope-test-graphs-")
    os.environ.pop("NEURONSCOPE_CACHE_MIB", None)
    atexit.register(shutil.rmtree, _graphs, ignore_errors=True)
torch.set_num_threads(1)  # The tests already run on every core.
os.environ["OMP_NUM_THREADS"] = "1"  # So do the processes that they start.


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_a_fixed_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@cache
def _hub_is_reachable():
    import huggingface_hub

    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url("openai-community/gpt2", "config.json"))
    except Exception:
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not _hub_is_reachable():
        pytest.skip("the Hugging Face Hub cannot be reached")


@pytest.fixture
def cli():
    """Run `neuron-profile` in this process, and check its exit status."""

    def run(*arguments, status=0):
        out, err = io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        assert (ended.value.code or 0) == status, err.getvalue()
        assert "did not expect" not in err.getvalue()
        return SimpleNamespace(out=out.getvalue(), err=err.getvalue(), json=lambda: loads(out.getvalue()))

    return run


@pytest.fixture(scope="module")
def browser():
    """Playwright holds the thread's event loop, which the tests of other modules need."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)
