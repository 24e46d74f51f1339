"""The page's section on the audit, in a real browser."""

from tests.report.sections import MARKUP, build_audit, build_result, build_verification

FAIL_COLOR, PASS_COLOR = "#c8322b", "#6cb2a6"


def test_each_layer_and_kind_has_its_worst_status_and_error(tab):
    findings = [
        build_result(10, 0, error=0.09),
        build_result(10, 1, error=0.10),
        build_result(10, 2, error=0.14),
        build_result(None, None, error=0.0, kind="embedding", format="bf16"),
        build_result(2, None, error=0.0, kind="router bias", format="f32"),
        build_result(2, None, error=0.0, kind="attention", format="bf16"),
        build_result(2, None, "q", "fail", 1.5, "scale off: 2", kind="attention", name=MARKUP),
    ]
    tab.show(build_audit(findings))
    assert tab.get_text("h1") == "FAIL 1 of 7 audited weights failed"
    assert "Read 1.5 KB of 4 KB in both checkpoints" in tab.get_text(".headline")
    assert tab.get_text(".problems summary") == "FAIL scale off 1 weight · layer 2 · attention"
    tooltips = {
        (2, 0): "Outside the layers, embedding 1 pass largest error 0",
        (0, 1): f"Layer 2, attention 1 fail, 1 pass largest error 1.500 {MARKUP} scale off: 2",
        (0, 2): "Layer 2, router bias 1 pass largest error 0",
        (1, 3): "Layer 10, routed expert 3 pass largest error 0.1400",
        (1, 1): "Layer 10, attention no such module",
    }
    for chart in ("audit-map", "audit-error-map"):
        assert {cell: tab.hover(chart, *cell, (4, 3)) for cell in tooltips} == tooltips
    (cells,) = tab.list_glyphs("audit-map", "Rect")
    colors = {
        (x, y): c for x, y, c in zip(cells["x"], cells["y"], cells["fill_color"], strict=True)
    }
    assert colors == {(0, 1): FAIL_COLOR} | dict.fromkeys([(2, 0), (0, 2), (1, 3)], PASS_COLOR)
    assert "routed expert nvfp4 3 100% 0.1000 0.1400 3 passed" in tab.get_text("#kinds")


def test_an_audit_with_no_reference_and_no_fault_has_only_the_table(tab):
    tab.show(build_audit([build_result(0, 0, "up", "unverified", None, "no reference")]))
    assert tab.get_text("h1") == "UNVERIFIED No fault found in 1 audited weight"
    assert "equality with the original" in tab.get_text(".headline")
    assert tab.list_panels() == ["By kind of module", "Provenance"]


def test_an_audit_in_which_all_passed_has_only_the_map_of_errors(tab):
    tab.show(build_audit([build_result(0, 0)]))
    assert tab.list_panels() == ["Relative error", "By kind of module", "Provenance"]
    assert tab.hover("audit-error-map", 0, 0, (1, 1)).endswith("largest error 0.09500")


def test_a_failed_audit_comes_first_and_names_its_own_source(tab):
    failure = build_result(0, 0, status="fail", error=1.0, reason="scale off")
    tab.show(build_verification([build_result(0, 0)], {0: 1}), build_audit([failure], "org/other"))
    assert tab.get_text("nav") == "Audit Experts"
    assert tab.page.title().startswith("Fail")
    assert "on org/other against org/other" in tab.get_text("#audit .origin")
