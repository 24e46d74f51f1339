import shutil

import pytest

from benchmarks.report_picture import launch_chromium
from tests.report.tab import Tab


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser, tmp_path):
    # Tall enough that no hover scrolls, which would close the tooltip.
    page = browser.new_page(viewport={"width": 1280, "height": 4000}, offline=True)
    errors = []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda error: errors.append(error))
    yield Tab(page, tmp_path)
    page.close()
    assert not errors
