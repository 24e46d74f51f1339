"""The page's panels of scores and losses, in a real browser."""

import random

import pytest

from hotslice.calibrate.quality import Loss, Measurement
from hotslice.calibrate.scores import ExpertScore, extract_criterion
from hotslice.checkpoint.families import PROJECTIONS
from tests.report.sections import (
    EMBEDDABLE_BYTES,
    MARKUP,
    build_calibration,
    build_result,
    build_verification,
)

COUNTS = {3: [10, 60, 0, 30], 5: [25, 25, 40, 10]}
ENERGIES = {3: [5, 1, 3, 1], 5: [1, 1, 1, 7]}
SCORES = {
    layer: {e: ExpertScore(COUNTS[layer][e], 0.5, 0.25, ENERGIES[layer][e]) for e in range(4)}
    for layer in COUNTS
}
SCORE_PANELS = ["Scores", "Share of the score kept", "Concentration"]


def build_selection(scores=COUNTS):
    findings = [build_result(*expert) for expert in ((3, 1), (3, 3), (5, 2))]
    scores = {layer: dict(enumerate(values)) for layer, values in scores.items()}
    return build_verification(findings, {3: 4, 5: 4}, scores=scores)


def test_an_assignments_scores_and_the_share_that_is_kept(tab):
    tab.show(build_selection())
    chart = "verification-score-map"
    assert tab.hover(chart, 1, 0, (2, 4)) == "Layer 3, expert 1 assignment 60 selected"
    assert tab.hover(chart, 3, 1, (2, 4)) == "Layer 5, expert 3 assignment 10 not selected"
    (cells,) = tab.list_glyphs(chart, "Rect")
    colors = [tuple(map(int, fill[4:-1].split(","))) for fill in cells["fill_color"]]
    assert [i for i, (red, _, blue) in enumerate(colors) if blue > red + 30] == [1, 3, 6]
    assert sum(colors[1]) < sum(colors[3])  # The higher score is darker.

    assert tab.list_glyphs("verification-kept-share", "VBar")[0]["top"] == [0.9, 0.4]
    expected = "Layer 5 1 of 4 experts keep 40% of the score"
    assert tab.hover("verification-kept-share", 1, 0, (1, 2)) == expected
    expected = "The top 2 of 4 experts have 77.5% of the score; 65% to 90% by layer"
    assert tab.hover("verification-concentration", 0, 0, (1, 1)) == expected


@pytest.mark.parametrize("values", [[-1, 2, -3, 0.5], [0, 0, 0, 0]])
def test_scores_that_have_no_shares_give_only_the_map(tab, values):
    tab.show(build_selection({3: values, 5: values}))
    assert [panel for panel in tab.list_panels() if panel in SCORE_PANELS] == ["Scores"]
    assert f"assignment {values[0]} not" in tab.hover("verification-score-map", 0, 0, (2, 4))


def test_the_selection_is_drawn_on_the_calibration_that_made_it(tab):
    tab.show(build_selection(), build_calibration(SCORES))
    assert tab.list_panels().count("Scores") == 1
    assert tab.get_text("[aria-pressed=true]") == "token_count"
    expected = "Layer 3, expert 1 energy 1 reap 0.2500 token_count 60 gate_sum 0.5000 selected"
    assert tab.hover("calibration-score-map", 1, 0, (2, 4)) == expected
    tab.select("energy")
    assert tab.list_glyphs("calibration-kept-share", "VBar")[0]["top"] == [0.2, 0.1]


def test_a_selection_from_other_scores_is_not_drawn_on_the_calibration(tab):
    tab.show(build_selection({3: [1, 9, 1, 9], 5: [1, 1, 9, 1]}), build_calibration(SCORES))
    panels = [panel for panel in tab.list_panels() if panel in SCORE_PANELS]
    assert panels == ["Scores", "Concentration", *SCORE_PANELS]
    assert "selected" not in tab.hover("calibration-score-map", 1, 0, (2, 4))
    assert "Loss against size" not in tab.list_panels()


def build_measurements(domains):
    """KL is 1/keep for `energy` on the first domain, times 2 for `reap` and 3 for the second."""
    return [
        Measurement(domain, str(keep), field, Loss(4, 4 + 4 * kl, kl, 0.75, 100))
        for domain, domain_factor in zip(domains, (1, 3), strict=True)
        for keep in (1, 2)
        for field, factor in (("energy", 1), ("reap", 2))
        for kl in [domain_factor * factor / keep]
    ]


def test_loss_against_size_for_each_criterion_and_domain(tab):
    measurements = build_measurements(["/home/me/code/a.jsonl", "/home/me/chat/a.jsonl"])
    tab.show(build_calibration(SCORES, measurements, keep=2, field="energy"))
    assert "Size at keep 2 9 MB 69.2% of the full model" in tab.get_text(".headline")
    assert tab.get_text("#loss table") == (
        "Criterion at keep 2 KL KL on code/a.jsonl KL on chat/a.jsonl Perplexity Top-1 agreement "
        "energy 1.00 0.500 1.50 7.746 75% reap 2.00 1.00 3.00 11.31 75%"
    )
    assert tab.get_text("#loss .selected").startswith("energy")

    def list_curves(chart):
        return sorted((line["x"], line["y"]) for line in tab.list_glyphs(chart, "Line"))

    assert list_curves("kl-curve") == [([7, 9], [2, 1]), ([7, 9], [4, 2])]
    assert tab.list_glyphs("kl-curve", "Scatter")[-1] == {"x": [9], "y": [1]}
    tab.select("code/a.jsonl")
    assert list_curves("perplexity-curve") == [([7, 9], [8, 6]), ([7, 9], [12, 8])]
    assert tab.hover("kl-curve", 0, 0, (1, 10)) == (
        "keep 1 size KL perplexity top-1 "
        "energy 7.000 MB 1.00 8.000 75% reap 7.000 MB 2.00 12.00 75%"
    )
    assert "/home/me" not in tab.page.content()


def test_an_inverted_selection_has_no_loss_and_a_phone_fits(tab):
    tab.page.set_viewport_size({"width": 360, "height": 4000})
    measurements = build_measurements([MARKUP.replace("/", ""), "b"])
    tab.show(build_calibration(SCORES, measurements, keep=2, field="energy", is_inverted=True))
    assert "no loss below is that of the selection" in tab.get_text(".headline")
    assert tab.page.locator(".figures, .selected, .ring, img").count() == 0
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360


def test_19200_experts_with_every_criterion_fit_and_draw(tab):
    draw = random.Random(0)
    findings = [
        build_result(layer, expert, name, error=draw.gauss(0.095, 0.001))
        for layer in range(3, 78)
        for expert in range(256)
        for name in PROJECTIONS
    ]
    scores = {
        layer: {
            expert: ExpertScore(draw.randrange(50_000), *(draw.expovariate(1) for _ in range(3)))
            for expert in range(256)
        }
        for layer in range(3, 78)
    }
    scores[77][255] = ExpertScore(123_456, 1, 1, 1)
    assignment = extract_criterion(scores, "energy")
    verification = build_verification(findings, dict.fromkeys(scores, 256), scores=assignment)
    tab.show(verification, build_calibration(scores))
    assert tab.path.stat().st_size < EMBEDDABLE_BYTES
    assert "token_count 123,456" in tab.hover("calibration-score-map", 255, 74, (75, 256))
