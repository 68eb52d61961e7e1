"""Make the manual's pictures from the product as it is: python scripts/pictures.py

It needs the `dev` extra and Chromium on PATH. Run it on an idle machine, as `neuron-top` shows the host's load too.
"""

import asyncio
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from neuronscope.profiler.live.reader import LiveReader
from neuronscope.traces.live.snapshots import live_folder
from neuronscope.viewer.top.demo import demo_running
from neuronscope.viewer.top.live_app import LiveApp

ROOT = Path(__file__).resolve().parent.parent
LLAMA = ROOT / "profiler/validation/reference/models/llama-3-8b"
PAGE_WIDTH_PX = 1280
TOP_SIZE = (150, 30)
TOP_WARM_UP_S = 45

# Each picture has its command, and the section of the page with which it ends.
PAGES = {
    "report.png": ("run dslim/bert-base-NER --seq 128 --instance inf2.xlarge", "summary"),
    "plan.png": (
        f"plan {shlex.quote(str(LLAMA))} --instance inf2.48xlarge --rate 20 --prompt-tokens 1000 --output-tokens 250 "
        "--max-ttft 1s --max-tpot 40ms",
        "load",
    ),
}


def picture_of_page(browser: Browser, command: str, last_section: str, picture: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(sys.executable).with_name("neuron-profile")
        subprocess.run([program, *shlex.split(command)], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        (report,) = Path(folder).glob("*.html")
        page = browser.new_page(viewport={"width": PAGE_WIDTH_PX, "height": 2000})
        page.goto(report.as_uri(), wait_until="networkidle")
        height_px = page.locator(f"#{last_section}").evaluate("section => section.getBoundingClientRect().bottom")
        page.screenshot(path=picture, clip={"x": 0, "y": 0, "width": PAGE_WIDTH_PX, "height": height_px + 16})


async def screen_of_top() -> str:
    """Let the demo run until its history has filled, and return the screen as SVG."""
    app = LiveApp(LiveReader(live_folder()).read, 1.0, "")
    with demo_running():
        async with app.run_test(size=TOP_SIZE) as pilot:
            await pilot.pause(TOP_WARM_UP_S)
            return app.export_screenshot(title="neuron-top --demo")


def picture_of_svg(browser: Browser, svg: str, picture: Path) -> None:
    page = browser.new_page(viewport={"width": 1500, "height": 1000}, offline=True)
    page.set_content(f"<style>text {{ font-family: 'DejaVu Sans Mono' }}</style>{svg}")
    page.locator("svg").first.screenshot(path=picture, omit_background=True)


def main() -> None:
    screen = asyncio.run(screen_of_top())
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        picture_of_svg(browser, screen, ROOT / "docs/top.png")
        for name, (command, last_section) in PAGES.items():
            picture_of_page(browser, command, last_section, ROOT / "docs" / name)


if __name__ == "__main__":
    main()
