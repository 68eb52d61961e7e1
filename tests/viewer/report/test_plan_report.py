"""A plan's advice and its page, on a tiny model whose prompts are padded to many times their length."""

import json
import shlex
from dataclasses import replace

import msgspec
import pytest

from neuronscope.profiler.analysis.plan import Miss, PlanFinding
from neuronscope.profiler.planning import advice, search
from neuronscope.profiler.sweep.points import Grid
from neuronscope.viewer.api.service_flags import ServiceFlags, service_of
from neuronscope.viewer.export.plan_json import as_json
from neuronscope.viewer.report.plan import render_plan
from neuronscope.viewer.wording.plan_advice import describe_outcome
from zoo import write_config

LOAD = {"rate": "1", "prompt_tokens": "100", "output_tokens": "2", "max_len": "16384", "max_batch": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan") / "llama"
    return write_config(folder, "llama", num_hidden_layers=1, max_position_embeddings=16384)


@pytest.fixture(scope="module")
def plan(folder):
    service = service_of(ServiceFlags(**LOAD, buckets="none", max_ttft="10s"))
    grid = Grid({"instance": ["inf2.xlarge", "inf2.8xlarge"]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(advice, "TIME_SHARE", 0)  # Only the first trial is made.
        return search.plan(str(folder), grid, service, lambda *_: None, wants_detail=True, advice=True)


def test_a_change_gives_what_its_finding_says_and_the_others_are_marked_untried(plan, folder, cli):
    first, *others = json.loads(as_json(plan))["findings"]
    again = cli("plan", folder, *shlex.split(f"{plan.rows[0].args} {first['change']}"), "--json", "--no-advice").json()

    assert first["change"] == "--buckets 128"
    assert again["rows"][0]["latency_s"]["p99"] == first["latency_s"] < plan.rows[0].latency_s.p99
    assert again["findings"] == []
    assert all("was not tried" in finding["caveat"] and finding["gain"] is None for finding in others)


def test_the_page_draws_the_target_and_fits_a_phone(plan, browser, tmp_path):
    path = tmp_path / "plan.html"
    path.write_text(render_plan(replace(plan, name="<i>mine</i>"), "neuron-profile plan"), encoding="utf-8")
    page = browser.new_page(viewport={"width": 375, "height": 800})
    trouble = []
    for event in "console", "pageerror":
        page.on(event, lambda item: trouble.append(str(item)))
    page.goto(path.as_uri())

    assert page.inner_text(".subject b") == "<i>mine</i>"
    assert page.inner_text("h1").startswith("The cheapest plan is 1 × inf2.xlarge")
    assert 10 in page.evaluate("$('#load .chart').layout.shapes.map((shape) => shape.y0)")
    assert page.evaluate("$('#cost-chart').data[0].y") == [row.usd_per_hour for row in plan.rows]
    assert page.locator(".step").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert trouble == []
    page.close()


def test_a_plan_that_was_interrupted_at_once_still_has_a_page(plan):
    page = render_plan(replace(plan, rows=[], detail=None, is_complete=False), "neuron-profile plan")

    assert "No set-up was finished." in page


def test_the_page_says_how_many_instances_each_row_needs_at_the_slow_end(plan):
    row = msgspec.structs.replace(plan.rows[1], holds_at_slow_end=False, instances_at_slow_end=3)

    assert "<td>needs 3</td>" in render_plan(replace(plan, rows=[row], detail=None), "neuron-profile plan")


def test_advice_on_a_target_out_of_reach_shows_the_time_that_it_was_judged_by(plan):
    before, after = (msgspec.structs.replace(plan.rows[0], miss=Miss("ttft_s", p99_s, 1, True)) for p99_s in (4, 3))
    finding = PlanFinding(title="", evidence="", row=after)

    assert "p99 first token when alone 3.00 s (-25%)" in describe_outcome(finding, replace(plan, rows=[before]))
