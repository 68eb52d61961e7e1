"""The commands that need no model, beside importing pandas."""

import sys

from processes import PROFILE, in_turn

if __name__ == "__main__":
    pandas, *others = in_turn([sys.executable, "-c", "import pandas"], [PROFILE, "--help"], [PROFILE, "ls"], rounds=7)
    for name, cost in zip(("--help", "ls"), others, strict=True):
        print(f"{name}: {cost.wall_s:.2f} s, {cost.wall_s / pandas.wall_s:.2f}x importing pandas")
