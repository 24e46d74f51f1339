"""The page's section on the fetched experts, in a real browser."""

import math
import random

import pytest

from hotslice.checkpoint.families import PROJECTIONS
from tests.report.sections import (
    EMBEDDABLE_BYTES,
    MARKUP,
    build_result,
    build_verification,
)


def test_19200_experts_that_each_fail_differently_fit_and_draw(tab):
    draw = random.Random(0)
    findings = [
        build_result(
            layer, expert, name, "fail", error, reason=f"scale off: by a factor of {error}"
        )
        for layer in range(3, 78)
        for expert in range(256)
        for name in PROJECTIONS
        for error in [draw.uniform(0.1, 3)]
    ]
    findings[-1].relative_error = 0.1234
    tab.show(build_verification(findings, dict.fromkeys(range(3, 78), 256)))
    assert tab.path.stat().st_size < EMBEDDABLE_BYTES
    assert tab.get_text("h1") == "FAIL All 57,600 projections failed"
    assert "and 57,580 more" in tab.get_text(".problems")
    corner = tab.hover("error-map", 255, 74, (75, 256))
    assert corner.startswith("Layer 77, expert 255") and "0.1234" in corner


def test_hover_gives_each_cells_values_where_layers_are_sparse(tab):
    findings = [
        build_result(2, 1),
        build_result(40, 3, "gate_proj", error=0.09),
        build_result(40, 3, "up_proj", "warn", 0.0, reason="blank data: row 3", format="bf16"),
    ]
    tab.show(build_verification(findings, {2: 4, 7: 4, 40: 4}))
    assert tab.get_text("h1") == "WARN 1 of 3 projections with warnings"
    for chart in ("selection-map", "error-map"):
        shown = tab.hover(chart, 3, 2, (3, 4))
        assert shown.startswith("Layer 40, expert 3")
        assert "gate_proj nvfp4 pass 64 0.99597 0.09000 up_proj bf16 warn 64 1.00000 0" in shown
        assert shown.endswith("blank data: row 3")
        assert tab.hover(chart, 0, 1, (3, 4)) == "Layer 7, expert 0 not selected"
    assert "bf16 · 1 projection · 1 with no error" in tab.get_text("#formats")
    assert tab.hover("histogram-0", 0, 0, (1, 40)).endswith("projections: 1")


def test_a_drag_zooms_a_map_and_a_double_click_undoes_it(tab):
    tab.show(build_verification([build_result(0, 0)], dict.fromkeys(range(8), 8)))
    tab.hover("selection-map", 4, 4, (8, 8))
    tab.page.mouse.down()
    chart = tab.page.locator("#selection-map")
    box = chart.bounding_box()
    tab.page.mouse.move(box["x"] + box["width"] - 20, box["y"] + box["height"] - 60, steps=5)
    tab.page.mouse.up()
    assert tab.hover("selection-map", 0, 0, (20, 20)).startswith("Layer 4, expert 4")
    chart.dblclick()
    assert tab.hover("selection-map", 0, 0, (20, 20)).startswith("Layer 0, expert 0")


def test_very_sparse_ids_are_drawn_without_their_gaps(tab):
    findings = [build_result(layer, expert) for layer in (0, 1) for expert in (5, 999_999)]
    tab.show(build_verification(findings, {0: 10**6, 1: 10**6}, stored=4))
    assert tab.get_text("h1") == "PASS All 4 projections passed"
    assert tab.hover("error-map", 1, 1, (2, 2)).startswith("Layer 1, expert 999999")


def test_markup_from_a_checkpoint_stays_text(tab):
    reason = f"{MARKUP}: {MARKUP}"
    findings = [
        build_result(0, 0, MARKUP, "fail", 1.0, module=MARKUP, reason=reason, format=MARKUP)
    ]
    tab.show(build_verification(findings, {0: 1}, location=MARKUP))
    assert tab.hover("error-map", 0, 0, (1, 1)).count(MARKUP) == 5
    for selector in ("header", ".problems li code", "#formats", "#provenance"):
        assert MARKUP in tab.get_text(selector)
    assert MARKUP in tab.page.title()
    assert tab.page.locator("img, b:text-is('x')").count() == 0


@pytest.mark.parametrize(
    ("status", "reason"),
    [("unverified", "no reference"), ("warn", "blank data: row 1"), ("fail", "bad global scale")],
)
def test_what_was_not_compared_is_never_called_passed(tab, status, reason):
    findings = [
        build_result(0, 0, status=status, error=None, reason=reason),
        build_result(0, 1, status="unverified", error=None, reason="no reference"),
    ]
    tab.show(build_verification(findings, {0: 2}))
    assert tab.get_text("h1").startswith(status.upper())
    assert "Nothing was compared" in tab.get_text(".headline")
    assert "weights other than routed experts" in tab.get_text(".headline")
    assert "n/a n/a" in tab.hover("selection-map", 0, 0, (1, 2))
    assert "pass" not in tab.get_text("body").lower()


def test_statistics_that_are_not_finite_and_a_phone(tab):
    findings = [
        build_result(0, 0, status="fail", error=math.inf, cosine=math.nan, reason="scale off: inf"),
        build_result(0, 1, status="fail", error=1e30, reason="scale off: 1e30"),
        build_result(
            0, 2, status="unverified", error=None, reason="unknown format", module="m" * 900
        ),
        build_result(0, 3, weights_compared=1, rows=10**6),
    ]
    tab.page.set_viewport_size({"width": 360, "height": 2400})
    tab.show(build_verification(findings, {0: 4}))
    assert "Values compared <0.1%" in tab.get_text(".headline")
    assert "2 failed 1 unverified 1 passed" in tab.get_text(".headline")
    assert "3 compared · 1 with no finite error" in tab.get_text("#formats")
    assert "fail 64 n/a n/a" in tab.hover("error-map", 0, 0, (1, 4))
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360


def test_findings_with_one_cause_are_one_entry(tab):
    findings = [
        build_result(layer, 0, status="fail", error=1.0, reason=f"scale off: by {factor}")
        for layer, factor in ((1, 2), (2, 2), (3, 4), (9, 2))
    ]
    findings.append(build_result(2, 1, status="warn", reason="blank data: row 3"))
    tab.show(build_verification(findings, dict.fromkeys((1, 2, 3, 9), 2)))
    assert [
        " ".join(text.split()) for text in tab.page.locator(".problems summary").all_inner_texts()
    ] == [
        "FAIL scale off 4 projections · layers 1-3, 9",
        "WARN blank data 1 projection · layer 2",
    ]
    names = {layer: f"model.layers.{layer}.mlp.experts.0.gate_proj" for layer in (1, 2, 3, 9)}
    expected = f"{names[1]} {names[2]} {names[9]} by 2 {names[3]} by 4"
    assert tab.get_text(".problems .fail ul") == expected


@pytest.mark.parametrize(
    ("options", "panels"),
    [
        ({}, ["Selection", "Relative error", "Error by format"]),
        ({"error": 0.0}, ["Selection"]),
        ({"error": None, "status": "unverified", "reason": "no reference"}, ["Selection"]),
    ],
)
def test_panels_with_nothing_to_show_are_omitted(tab, options, panels):
    tab.show(build_verification([build_result(0, 0, **options)], {0: 2}))
    assert tab.list_panels() == [*panels, "Bytes", "Time per stage", "Provenance"]
