"""Wherever a cost is shown, so are the kind and the date of the price that it rests on."""

from pathlib import Path

import torch

from helpers import mlp, recorded


def test_a_run_and_a_diff_name_the_kind_of_each_price(cli):
    for name, instance in ("a", "inf2.xlarge"), ("b", "trn2.3xlarge"):
        recorded(mlp(), torch.randn(4, 64), instance=instance).save(f"{name}.nstrace")

    document = cli("view", "b.nstrace", "--output-format", "json").json()
    summary = " ".join(cli("view", "b.nstrace", "--output-format", "summary-text").out.split())
    mixed = " ".join(cli("diff", "a.nstrace", "b.nstrace", "--html", "diff.html").out.split())

    assert [document[key] for key in ("usd_per_hour", "price_kind", "price_date")] == [
        2.235,
        "Capacity Block",
        "2026-07-22",
    ]
    assert "$2.235/h (Capacity Block, 2026-07-22)" in summary
    assert "inf2.xlarge at $0.758/h (on-demand, 2026-07-20)" in mixed
    assert "not comparable" in mixed
    assert "not comparable" in Path("diff.html").read_text(encoding="utf-8")
    assert "not comparable" not in cli("diff", "a.nstrace", "a.nstrace").out
