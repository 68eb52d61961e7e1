"""The declared versions agree, and a wheel and a git URL, installed outside the checkout, both run the demo."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import ROOT


def call(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def committed_copy(folder):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "copy"],
    ):
        call("git", *command, cwd=folder)
    return folder


def test_no_floor_is_below_what_another_dependency_needs():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    floors = {own.name: limit.version for own in declared for limit in own.specifier if limit.operator == ">="}
    too_low = [
        f"{package} needs {needed}"
        for package in floors
        for needed in map(Requirement, requires(package) or ())
        if (floor := floors.get(canonicalize_name(needed.name)))
        and (needed.marker is None or needed.marker.evaluate({"extra": ""}))
        and floor not in needed.specifier
    ]

    assert too_low == []


@pytest.mark.packaging
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(tmp_path, form):
    pip, flags = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation"]
    source = f"git+{committed_copy(tmp_path / 'repository').as_uri()}"
    if form == "wheel":
        call(*pip, "wheel", *flags, "--wheel-dir", "wheels", ROOT)
        (source,) = Path("wheels").glob("*.whl")
    call(*pip, "install", *flags, "--target", "site", source)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    Path("profiler.py").write_text("raise SystemExit('a file of the same name as one of ours was imported')")

    home = call(sys.executable, "-c", "import neuronscope.profiler as it; print(it.__file__)", env=environment)
    output = call(sys.executable, "site/bin/neuron-profile", "run", "--json", "--html", "demo.html", env=environment)

    assert Path(home.strip()).is_relative_to(tmp_path / "site")
    assert json.loads(output)["summary"]["latency_s"] > 0
    assert "emulated" in Path("demo.html").read_text()
