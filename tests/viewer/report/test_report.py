"""The report, in a real browser."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import neuronscope
from helpers import AWKWARD_NAME, REFERENCE_MODELS, awkwardly_named, mlp, recorded
from neuronscope.profiler.analysis import condensed
from neuronscope.traces.units import format_bytes
from neuronscope.viewer.cli.main import main
from neuronscope.viewer.report import page as report_page
from zoo import write_config


@pytest.fixture(scope="module")
def bert_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    with pytest.raises(SystemExit):
        main(["run", str(REFERENCE_MODELS / "bert-base"), "--auto-cast", "matmult", "-o", str(folder / "bert.nstrace")])
    return folder / "bert.html"


PHONE = {"width": 375, "color_scheme": "dark"}


def load(browser, path, trouble, width=1280, **settings):
    """Open a page, and note each of its console messages, errors, dialogs and requests in `trouble`."""
    page = browser.new_page(viewport={"width": width, "height": 900}, **settings)
    address = Path(path).resolve().as_uri()

    def note_request(request):
        if request.url != address and not request.url.startswith(("data:", "blob:")):
            trouble.append(request.url)

    for event in "console", "pageerror", "dialog":
        page.on(event, lambda item: trouble.append(str(item)))
    page.on("request", note_request)
    page.goto(address)
    return page


@pytest.fixture
def open_page(browser):
    """Give a function that opens a page for this test alone. Any trouble on it fails the test."""
    trouble = []
    pages = []

    def open_it(path):
        pages.append(load(browser, path, trouble))
        return pages[-1]

    yield open_it
    for page in pages:
        page.close()
    assert trouble == []


@pytest.fixture(scope="module")
def loaded_pages():
    return {}


@pytest.fixture
def shared_page(browser, loaded_pages):
    """Give a function that lends a report, which is loaded only once, since loading takes longer than most checks.

    Its table, selection and zoom are reset between tests. A test that changes anything else must put it back.
    """
    troubles = []

    def lend(path, **settings):
        key = path, *settings.items()
        if key not in loaded_pages:
            trouble = []
            loaded_pages[key] = load(browser, path, trouble, **settings), trouble
        page, trouble = loaded_pages[key]
        troubles.append(trouble)
        page.evaluate(
            """() => {
              for (const control of ["#search", "#bound-filter", "#table-stage"]) $(control).value = "";
              $("#fold").checked = true;
              table.sort = { column: 0, sign: -1 };
              table.refilter();
              if (state.selected) select(null);
              for (const button of document.querySelectorAll(".reset:not([hidden])")) button.click();
              scrollTo(0, 0);
            }"""
        )
        return page

    yield lend
    for trouble in troubles:
        seen = list(trouble)
        trouble.clear()
        assert seen == []


def column(page, number):
    return page.locator(f"#ops tbody td:nth-child({number})").all_inner_texts()


def test_sorting_searching_and_filtering(shared_page, bert_report):
    page = shared_page(bert_report)
    assert column(page, 2)[0].startswith("linear × 12")

    page.click("#ops th:has-text('FLOPs')")
    assert column(page, 6)[:3] == ["604 M", "604 M", "151 M"]  # 2 x 128 x 768 x 3072, and 768 for 3072.
    page.click("#ops th:has-text('FLOPs')")
    assert column(page, 6)[0] == "0"

    page.fill("#search", "layer.7. QUERY linear")
    assert [text.split("\n")[0] for text in column(page, 3)] == ["encoder.layer.7.attention.self.query"]

    page.fill("#search", "attention.self")
    page.select_option("#bound-filter", "compute")
    assert {text.split()[0] for text in column(page, 9)} == {"compute"}
    folded = len(column(page, 1))
    page.uncheck("#fold")
    assert page.inner_text("#count").startswith(f"{12 * folded} of {12 * folded} rows")


def selection(page):
    return page.evaluate(
        """() => ({
          rows: document.querySelectorAll("#ops tr.selected").length,
          points: document.querySelector("#roofline-chart").data.at(-1).marker.opacity.filter((it) => it === 1).length,
          modules: document.querySelector("#module-chart").data[0].marker.line.width.filter(Boolean).length,
          timeline: document.querySelector("#timeline-chart").data.at(-2).x.length > 0,
        })"""
    )


def click_on(page, locator):
    """Click as a mouse does, because plotly listens on a layer above its marks."""
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)
    page.wait_for_timeout(200)
    page.mouse.down()
    page.mouse.up()


def test_choosing_an_operator_anywhere_selects_it_everywhere_and_says_why(shared_page, bert_report):
    page = shared_page(bert_report)

    page.click("#ops tbody tr:has-text('attention.self.key') >> nth=0")
    assert "128 FLOP/byte is under the Tensor engine's ridge of 337: memory-bound." in page.inner_text("#detail")
    assert selection(page) == {"rows": 1, "points": 1, "modules": 6, "timeline": True}

    page.click("#zoom")
    start, end = page.evaluate("document.querySelector('#timeline-chart').layout.xaxis.range")
    assert 0 < end - start < 100

    for target in (
        "#roofline-chart .trace:last-child .point",
        "#module-chart .slice:has-text('linear')",
        "#timeline-chart .nsewdrag",
    ):
        page.keyboard.press("Escape")
        assert selection(page) == {"rows": 0, "points": 0, "modules": 0, "timeline": False}
        click_on(page, page.locator(target).first)
        page.wait_for_selector("#detail:visible")
        assert selection(page)["rows"] == 1


def test_the_icicle_folds_layers_and_drills_down(shared_page, bert_report):
    page = shared_page(bert_report)

    click_on(page, page.locator("#module-chart .slice:has-text('layer.* × 12')"))

    page.wait_for_function("() => document.querySelector('#module-chart').data[0].level")
    page.evaluate("() => { Plotly.restyle($('#module-chart'), { level: null }); }")


def test_the_roofline_has_its_ridge_and_no_point_above_its_roof(shared_page, bert_report):
    roofline = shared_page(bert_report).evaluate("state.program.roofline")

    assert (roofline["roofs"][0]["label"], roofline["roofs"][0]["ridge_text"]) == ("Tensor, bf16: 91.8 TFLOP/s", "337")
    for point in roofline["points"]:
        assert point["flops_per_s"] <= min(91.76e12, (point["intensity"] or 1e9) * 272e9)


def test_a_phone_in_the_dark(shared_page, bert_report):
    page = shared_page(bert_report, **PHONE)
    background = "document.querySelector('#roofline-chart').layout.paper_bgcolor"

    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.locator(".peak").evaluate("(it) => it.scrollWidth <= it.clientWidth")
    assert page.evaluate(background) == "#1b1e22"
    page.click("#theme")
    assert page.evaluate(background) == "#fff"
    page.click("#theme")


def test_names_stay_text(open_page):
    recorded(awkwardly_named(), torch.randn(512)).export_html("report.html")
    page = open_page("report.html")

    page.click("#ops tbody tr >> nth=0")
    page.click("#ops tbody tr:has-text('onerror')")

    assert page.text_content("#detail .path") == AWKWARD_NAME
    assert page.locator("img").count() == 0
    assert any("</script><img" in text for text in page.locator("#module-chart text").all_text_contents())


def test_each_program_of_a_run_can_be_chosen(open_page):
    with neuronscope.profile() as run:
        mlp(1024)(torch.randn(1024))
        nn.Flatten(0)(torch.randn(2, 2))  # It does no work at all.
    run.export_html("report.html")
    page = open_page("report.html")

    page.check("label:has-text('Flatten') input")

    assert page.locator("#summary .subject:visible b").inner_text() == "Flatten"
    assert column(page, 2) == ["(overhead)"]


def test_a_run_shows_itself_in_a_notebook(open_page):
    Path("notebook.html").write_text('<meta charset="utf-8">' + recorded(mlp(), torch.randn(64))._repr_html_())

    assert open_page("notebook.html").frame_locator("iframe").locator("#roofline-chart .point").count() > 0


def test_the_comparison_page(cli, open_page):
    for name, rows in ("a", 1), ("b", 900):
        recorded(awkwardly_named(), torch.randn(rows, 512)).save(f"{name}.nstrace")
    cli("diff", "a.nstrace", "b.nstrace", "--html", "diff.html")

    page = open_page("diff.html")

    assert "higher" in page.inner_text("h1")
    assert "memory → compute" in page.inner_text("tr:has-text('onerror')")
    assert "slower" in page.inner_text("tr:has-text('(host)')")


def test_the_sweep_page_draws_both_charts_and_keeps_names_as_text(open_page, cli):
    name = "<img src=x onerror=alert(1)>.toml"
    Path(name).write_text("bandwidth_gb_per_s = 100\nmemory_gib = 8\nusd_per_hour = 0.001\n[peak_tflops]\nfp32 = 1")
    cli("sweep", "--instance", f"inf2.xlarge,{name}", "--batch", "1,4", "--html", "sweep.html")
    page = open_page("sweep.html")

    assert name in page.inner_text("h1")
    assert name in page.text_content("#batch-chart")
    assert "inf2.xlarge" in page.text_content("#frontier-chart .annotation-text")  # A bound does not win a ranking.
    assert page.locator("#frontier-chart .point").count() == page.locator("#batch-chart .point").count() == 4
    assert page.locator(".ranking").first.evaluate("(it) => it.scrollWidth <= it.clientWidth")


def test_a_long_program_is_aggregated_and_keeps_its_time(browser, monkeypatch):
    for module in condensed, report_page:
        monkeypatch.setattr(module, "MAX_LISTED_ROWS", 10)
    monkeypatch.setattr(condensed, "MAX_GROUPS", 3)
    run = recorded(torch.nn.Sequential(*(mlp() for _ in range(8))), torch.randn(4, 64))
    run.export_html("long.html")
    page = browser.new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.goto(Path("long.html").resolve().as_uri())
    page.click("#ops tbody tr")
    groups = page.evaluate("state.program.groups")

    assert (errors, len(groups), sum(group["count"] for group in groups)) == ([], 3 + 1, len(run.ops))
    assert sum(group["total_s"] for group in groups) == pytest.approx(run.summary.device_time_s)
    assert "aggregated" in page.inner_text("#operators")


class Layers(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Give the report and the run of 42 layers in two stages. The number 40 is also a size, and begins another."""
    path = tmp_path_factory.mktemp("pipeline") / "pipeline.html"
    example = torch.ones(4, 40, 400)
    compiled = neuronscope.trace(Layers(42, 400), example, shape_only=True, pp=2, microbatches=4)
    with neuronscope.profile(advice=False) as run:
        compiled(example)
    run.export_html(path)
    return path, run


def modules(page):
    return [text.split("\n")[0] for text in column(page, 3)]


def time_range(page):
    return page.evaluate("timeline.chart.layout.xaxis.range")


def test_a_pipeline_is_searched_by_layer_and_read_by_stage(shared_page, pipeline):
    path, run = pipeline
    page = shared_page(path)

    for query, found in ("layer 40 linear", "layers.40.0"), ("layers.4 gelu", "layers.4.1"):
        page.fill("#search", query)
        assert modules(page) == [found]
    assert "fused into linear" in column(page, 2)[0]

    page.fill("#search", "linear")
    for stage, rows in run.ops.query("op == 'aten.linear'").groupby("stage"):
        page.select_option("#table-stage", str(stage))
        assert sum(page.evaluate("table.all.map((row) => row.time_ns)")) == pytest.approx(rows["time_s"].sum() * 1e9)
        page.select_option("#memory-stage", str(stage))
        assert page.inner_text("#alive h3").endswith(f"in stage {stage}")
        assert f"weights {format_bytes(len(rows) * 401 * 400 * 4)}" in page.inner_text("#hbm-legend")
    page.select_option("#timeline-stage", "1")
    assert set(page.evaluate("timeline.lanes.map((lane) => lane.stage)")) == {1}
    page.select_option("#timeline-stage", "")
    assert page.evaluate("[8, 1536, 3 * 2 ** 30].map(formatBytes)") == ["8 B", "1.50 KiB", "3.00 GiB"]


def test_the_timeline_zooms_to_one_run_of_one_layer_until_it_is_reset(shared_page, pipeline):
    page = shared_page(pipeline[0])
    whole = time_range(page)
    lit_points = "timeline.chart.data.at(-2).x.length"
    page.click("#ops tbody tr >> nth=0")
    lit_for_all_layers = page.evaluate(lit_points)

    page.click("#zoom")
    zoomed = time_range(page)

    assert "4 with these shapes" in page.inner_text("#detail")
    assert zoomed[1] - zoomed[0] < whole[1] / 10
    assert 0 < page.evaluate(lit_points) < lit_for_all_layers / 10
    page.click("#theme")
    assert time_range(page) == zoomed
    page.click("#timeline .reset")
    assert time_range(page) == whole
    assert page.locator("#timeline .reset").is_hidden()


def test_the_roofline_holds_every_mark_and_a_click_picks_the_one_it_centres(shared_page, bert_report):
    page = shared_page(bert_report)
    # The slowest group gets a tiny neighbour just off its centre, and the next one an absurdly low intensity.
    page.evaluate(
        """() => {
          window.realPoints = JSON.stringify(state.program.roofline.points);
          const { points } = state.program.roofline;
          const [big, tiny] = [points[0], points.at(-1)];
          Object.assign(tiny, { intensity: big.intensity * 1.01, flops_per_s: big.flops_per_s });
          Object.assign(points[1], { intensity: 1e-8, flops_per_s: 1e3 });
          roofline.draw();
        }"""
    )
    marks = page.locator("#roofline-chart .trace:last-child .point")

    click_on(page, marks.first)

    assert page.evaluate("state.selected.group === state.program.roofline.points[0].group")
    assert "linear × 12" in page.inner_text("#roofline-tip")
    assert "more here" in page.inner_text("#roofline-tip")
    assert page.evaluate("roofline.chart.layout.xaxis.range[0]") > -3
    assert "off the scale" in page.inner_text("#roofline-rest")
    area = page.locator("#roofline-chart .nsewdrag").evaluate("(it) => it.getBoundingClientRect().toJSON()")
    for box in marks.evaluate_all("(all) => all.map((it) => it.getBoundingClientRect().toJSON())"):
        assert area["left"] <= box["left"] < box["right"] <= area["right"]
        assert area["top"] <= box["top"] < box["bottom"] <= area["bottom"]
    page.evaluate("() => { state.program.roofline.points = JSON.parse(realPoints); roofline.draw(); }")


@pytest.mark.parametrize("settings", [PHONE, {}], ids=["phone", "desktop"])
def test_the_header_the_chosen_row_and_the_links_stay_in_sight(shared_page, bert_report, settings):
    page = shared_page(bert_report, **settings)
    width = page.viewport_size["width"]
    page.uncheck("#fold")
    row = page.locator("#ops tbody tr").nth(20)
    row.evaluate("(it) => it.scrollIntoView(false)")

    row.click()

    nav, header, panel = (page.locator(name).bounding_box() for name in ("nav", "#ops thead", "#detail"))
    box = row.bounding_box()
    assert header["y"] == pytest.approx(nav["height"], abs=1)
    assert header["y"] + header["height"] <= box["y"] < box["y"] + box["height"] <= panel["y"]
    for part in page.locator("nav a").last, row.locator("td").nth(1), row.locator("td").last:
        box = part.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= width
    longest = row.locator(".bound").evaluate(
        "(it) => { it.lastChild.data = 'communication'; return it.getBoundingClientRect().right; }"
    )
    assert longest <= page.locator("#ops").evaluate("(it) => it.getBoundingClientRect().right")
    # 2 x 128 x 768 x 3072 FLOPs, over a weight of 768 x 3072 x 2 bytes and a bias.
    assert "604 MFLOP ÷ 4.5" in page.inner_text("#detail")
    assert "91.8 TFLOP/s ÷ 272 GB/s = 337 FLOP/byte" in page.inner_text("#detail")


def test_a_training_step_has_its_parts_on_the_timeline(cli, open_page, tmp_path):
    options = "--phase", "train", "--seq", 16, "--dp", 2, "--no-advice"
    cli("run", write_config(tmp_path / "bert", "bert"), *options, "--html", "train.html")
    page = open_page("train.html")

    parts = page.evaluate("decode(timeline.lanes[0].activity)")
    assert parts == ["forward", "backward", "optimizer", "collective", "optimizer"]
    assert page.locator("#timeline-legend li").count() == 4


def test_a_training_pipeline_shows_its_passes_until_a_stage_is_chosen(cli, open_page, tmp_path):
    options = "--phase", "train", "--seq", 16, "--pp", 2, "--grad-accum", 10, "--no-advice"
    cli("run", write_config(tmp_path / "bert", "bert"), *options, "--html", "train.html")
    page = open_page("train.html")

    assert page.evaluate("timeline.lanes.map((lane) => lane.start_ns.length)") == [2 * 10 + 1] * 2
    assert "For 2 batches" in page.inner_text("#timeline-hint")
    page.evaluate("timeline.show(state.ops.find((op) => op.stage === 1))")
    assert page.evaluate("timeline.lanes.slice(0, 2).map((lane) => lane.prefix + lane.label)")[1] == "Stage 1 · Tensor"


def test_the_pages_need_no_newer_browser_than_plotly_does():
    """Each of these came after Chrome 93, Firefox 92 or Safari 15.4."""
    newer = re.compile(
        r"(Map|Object)\.groupBy|\.findLast|\.to(Sorted|Reversed|Spliced)\(|\.with\(|structuredClone|withResolvers"
        r"|\(\?<[=!]|:has\(|color-mix|light-dark|@container|@layer|subgrid|\d[dsl]v[hw]\b"
    )
    assets = Path(report_page.__file__).with_name("assets").iterdir()

    assert [(path.name, found[0]) for path in assets if (found := newer.search(path.read_text()))] == []
