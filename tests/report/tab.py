"""A browser tab that shows a report."""

import msgspec

from hotslice.report.document import Section
from hotslice.report.page import render_page

# The area inside a chart's axes, relative to the chart.
FRAME = "chart => chart.view.frame.bbox.box"
# The coordinates of each glyph that a chart draws, by the glyph's type.
GLYPHS = """(chart, type) => chart.view.model.renderers
  .filter((renderer) => renderer.glyph?.type === type)
  .map(({ data_source: { data } }) =>
    Object.fromEntries(Object.entries(data).map(([key, values]) => [key, [...values]])))"""


class Tab:
    def __init__(self, page, directory):
        self.page, self.path, self.requests = page, directory / "report.html", []
        page.on("request", lambda request: self.requests.append(request.url))

    def open(self, path):
        self.requests.clear()
        self.page.goto(path.as_uri())
        self.page.wait_for_selector("body[data-drawn]")
        assert [url for url in self.requests if not url.startswith("data:")] == [path.as_uri()]

    def show(self, *sections):
        """Open the page of `sections`, which pass through JSON as they do in a run."""
        stored = msgspec.json.decode(msgspec.json.encode(sections), type=list[Section])
        self.path.write_text(render_page(stored))
        self.open(self.path)

    def get_text(self, selector):
        return " ".join(self.page.inner_text(selector).split())

    def list_panels(self):
        headings = self.page.locator("h2")
        return headings.evaluate_all("all => all.map((h) => h.firstChild.textContent.trim())")

    def list_glyphs(self, chart, glyph_type):
        return self.page.locator(f"#{chart}").evaluate(GLYPHS, glyph_type)

    def select(self, label):
        self.page.click(f"button:text-is('{label}')")
        self.page.wait_for_selector(f"button[aria-pressed=true]:text-is('{label}')")

    def hover(self, chart, column, row, shape):
        """The tooltip of a cell in a map of `shape`, which is rows by columns."""
        area = self.page.locator(f"#{chart}")
        self.page.mouse.move(0, 0)
        self.page.wait_for_selector("#tooltip", state="hidden")
        box = area.evaluate(FRAME)
        x, y = box["width"] * (column + 0.5) / shape[1], box["height"] * (row + 0.5) / shape[0]
        area.hover(position={"x": box["x"] + x, "y": box["y"] + y})
        self.page.wait_for_selector("#tooltip")
        return self.get_text("#tooltip")
