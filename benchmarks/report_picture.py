"""Take a screenshot of a run's report.html, as for docs/report.png.

    python -m benchmarks.report_picture RESULTS docs/report.png --last-panel Scores

Needs `chromium` on the PATH.
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from hotslice.pipeline.results import Results

WIDTH = 1160
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--last-panel", default="Provenance", help="the title of a panel")
    arguments = parser.parse_args()
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=2)
        page.goto(Results(arguments.results.resolve()).page.as_uri())
        page.wait_for_selector("body[data-drawn]")
        panel = page.locator(f"section:has(h2:has-text('{arguments.last_panel}'))").first
        height = panel.evaluate("panel => panel.offsetTop + panel.offsetHeight + 15")
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": height}
        page.screenshot(path=arguments.picture, full_page=True, clip=clip)


if __name__ == "__main__":
    main()
