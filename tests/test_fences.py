import os
import subprocess
import sysconfig
from pathlib import Path

from helpers import ROOT

PLANTED = """\
from torch.utils import _pytree
import jax.extend.core
jax.core.Literal
tensor._version
getattr(operator, "_opoverload")
cached_file(name, _raise_exceptions_for_missing_entries=False)
self._own, cls._own, super()._own, row._asdict(), model.__name__, os._exit(0)
"""


def test_the_linter_names_each_private_use_outside_the_fences():
    fences = Path("neuronscope/runtime/fences")
    fences.mkdir(parents=True)
    for package in "neuronscope", "neuronscope/runtime", fences:
        Path(package, "__init__.py").touch()
    Path(fences, "allowed.py").write_text(PLANTED)
    Path("neuronscope/planted.py").write_text(PLANTED)
    linter = Path(sysconfig.get_path("scripts"), "lint-imports")

    result = subprocess.run(
        [linter, "--config", ROOT / "pyproject.toml", "--contract", "fences"],
        env=os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 1
    assert [line for line in result.stdout.splitlines() if ".py:" in line] == [
        "neuronscope/planted.py:1: torch.utils._pytree",
        "neuronscope/planted.py:2: jax.extend.core",
        "neuronscope/planted.py:3: jax.core",
        "neuronscope/planted.py:4: tensor._version",
        "neuronscope/planted.py:5: operator._opoverload",
        "neuronscope/planted.py:6: _raise_exceptions_for_missing_entries=",
    ]
