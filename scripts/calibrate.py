"""Fit the constants that the makers do not publish to the reference measurements, and work out the error bands.

    .venv/bin/python scripts/calibrate.py [neuron] [gpu] [serving] [training]

It rewrites runtime/hardware/calibrated.toml, the tables of docs/accuracy.md and its plot, in a few minutes.
"""

import gc
import re
import sys
import tomllib
from pathlib import Path

import msgspec
import tomlkit

from calibration.gpu import calibrate_gpu
from calibration.neuron import calibrate_neuron
from calibration.outcome import Outcome
from calibration.plot import plot
from calibration.serving import calibrate_serving
from calibration.training import calibrate_training
from neuronscope.runtime.hardware.catalog import read_data

ROOT = Path(__file__).parents[1]
HEADER = "# Calibrated: written by scripts/calibrate.py. device.py and error_band.py say what each figure means."
KINDS = {"neuron": calibrate_neuron, "gpu": calibrate_gpu, "serving": calibrate_serving, "training": calibrate_training}


def write_constants(outcome: Outcome) -> None:
    """Replace the outcome's tables in calibrated.toml, and keep those of the other kinds of core."""
    path = ROOT / "runtime/hardware/calibrated.toml"
    tables = tomllib.loads(path.read_text())
    tables["constants"] |= outcome.constants
    tables["bands"] |= msgspec.to_builtins(outcome.bands)
    path.write_text(f"{HEADER}\n\n{tomlkit.dumps(tables)}")
    read_data.cache_clear()  # The later fits build on the constants that were just written.


def write_page(outcome: Outcome) -> None:
    """Replace the outcome's tables in docs/accuracy.md, each between its markers."""

    def fill(found: re.Match[str]) -> str:
        name = found[1]
        if name not in outcome.page_tables:
            return found[0]
        return f"<!-- {name} -->\n{outcome.page_tables[name]}\n<!-- end -->"

    page = ROOT / "docs/accuracy.md"
    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page.read_text(), flags=re.S))
    if outcome.plotted:
        (ROOT / "docs/accuracy.svg").write_text(plot(outcome.plotted))


def main() -> None:
    gc.disable()  # Millions of graph objects stay alive throughout.
    kinds = sys.argv[1:] or list(KINDS)
    if not set(kinds) <= set(KINDS):
        sys.exit(f"Name what to calibrate, from: {', '.join(KINDS)}.")
    for kind in kinds:
        outcome = KINDS[kind]()
        print(outcome.constants, flush=True)
        write_constants(outcome)
        write_page(outcome)


if __name__ == "__main__":
    main()
