"""Every column, row and layer id that could change a selection is followed, or is an error."""

import resource
import subprocess
import sys

import pytest

from hotslice import HotsliceError

HOT = {1: [2, 5], 2: [0, 7]}
ROWS = [[5, 2, 3], [7, 0, 1]]


def make_flag_table(column, true, false):
    rows = [(1, 5, true), (1, 3, false), (1, 2, true), (2, 7, true), (2, 1, false), (2, 0, true)]
    return "\n".join([f"layer,expert,{column}", *(",".join(map(str, row)) for row in rows)])


@pytest.mark.parametrize("column", ["use", "keep", "Included"])
@pytest.mark.parametrize(("true", "false"), [("Y", "N"), ("x", ""), ("on", "off"), (1, 0)])
def test_flag_columns_are_followed(select_from_file, column, true, false):
    assert select_from_file(make_flag_table(column, true, false), "a.csv").experts == HOT


@pytest.mark.parametrize("column", ["use", "device", "状态"])
@pytest.mark.parametrize(("true", "false"), [("gpu", "cpu"), ("WAHR", "FALSCH"), ("hot", "hto")])
def test_unknown_labels_need_a_field(select_from_file, column, true, false):
    text = make_flag_table(column, true, false)
    with pytest.raises(HotsliceError, match=f"`{column}.{true.lower()}`"):
        select_from_file(text, "a.csv")
    assert select_from_file(text, "a.csv", field=f"{column}.{true}").experts == HOT
    all_rows = select_from_file(text, "a.csv", field="expert").experts
    assert all_rows == {1: [2, 3, 5], 2: [0, 1, 7]}


@pytest.mark.parametrize(
    "text",
    [
        'layer,expert,note\n1,5,"two\nlines, here"\n1,2,b\n2,7,\n2,0,c\n',
        ",layer,expert\n0,1,5\n1,1,2\n2,2,7\n3,2,0\n",
        "method,layer,expert\nsum,1,5\nsum,1,2\nsum,2,7\nsum,2,0\n",
    ],
    ids=["free_text", "row_index", "constant"],
)
def test_columns_that_cannot_change_the_selection_are_skipped(select_from_file, text):
    assert select_from_file(text, "a.csv").experts == HOT


@pytest.mark.parametrize(
    ("text", "keep", "message"),
    [
        ('title\nlayer,expert,note\n1,5,a\n1,2,"b\n2,7,c\n', None, "malformed.*line 4"),
        ('layer,expert,note\n1,5,"a\n1,2,b\n2,7,"c\n2,0,d\n', None, "line 2 opens a quote"),
        ('layer,expert,note\n1,5,"a\nb"\n1,9,c\n', None, "line 4.*no expert 9"),
        ("layer,expert\n1,5\x007\n", None, "NUL"),
        ("1,5,hot\nlayer,expert,tier\n2,7,hot\n", None, "not numeric"),
        ("layer,expert,tier\n1,5,\n1,2,\n", None, "`tier`.*not a known flag"),
        ("layer,expert,hot,enabled\n1,5,1,1\n1,2,1,0\n", None, "`hot`, `enabled`"),
        (",layer,expert\nY,1,5\nN,1,2\n", None, "unnamed column 1"),
        ("layer,e0,e1,use\n1,5,2,Y\n2,7,0,N\n", None, "`experts`, `use`"),
        ("layer,hot_expert,use\n1,5,Y\n1,2,N\n", None, "both `hot_expert` and `use`"),
        ("layer,hot_expert,count\n1,5,1\n1,2,90\n", 1, "`field`"),
        ("layer,expert,position\n1,5,0\n1,2,1\n", 1, "no expert occurs twice"),
        ("layer,expert,count\n1,0,50.165\n1,1,9.200\n", 1, "line 2.*'50.165' could be thousands"),
        ("layer,0,1,2,3,4,5,6,7\n1" + ",1.034" * 8, 1, "could be thousands"),
        ("9,999,1.034,9,9,9,9,9\n" * 2, 1, "could be thousands"),
        ("layer,expert,count\n1,5,70\n1,2,40\n", 3, "cannot fill `keep`: layer 1 needs 3.*only 2"),
        ("layer,expert,count\n1,5,70\n1,2,40\n", 8, "cannot fill `keep`"),
        ("layer,expert,count\n1,5,70\n1,2,40\n", "50%", "cannot fill `keep`"),
        ("layer,experts\n1,5 2\n1,3 4\n2,7 0\n", 2, "layer 1 is given twice"),
    ],
)
def test_ambiguous_tables_are_refused(select_from_file, text, keep, message):
    with pytest.raises(HotsliceError, match=message):
        select_from_file(text, "a.csv", keep=keep)


def test_scores_with_three_decimals_are_not_thousands(select_from_file):
    text = "layer,expert,score\n1,0,50.165\n1,1,9.200\n"
    assert select_from_file(text, "a.csv", keep=1).scores == {(1, 0): 50.165}
    records = [{"layer": 1, "expert": 0, "score": 1.125}, {"layer": 1, "expert": 1, "score": 1}]
    assert select_from_file(records, keep=1).scores == {(1, 0): 1.125}


@pytest.mark.parametrize(
    "labels",
    [{"routed_layers": [3, 1]}, {"layer_ids": ["layer_3", "1"]}, {"meta": {"moe_layers": [3, 1]}}],
)
def test_a_layer_list_labels_the_rows(select_from_file, labels):
    assert select_from_file({**labels, "hot_experts": ROWS}).experts == {3: [2, 3, 5], 1: [0, 1, 7]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"routed_layers": [3, 4], "hot": ROWS}, "no experts in layer 4"),
        ({"routed_layers": [2, None], "hot": ROWS}, "not a layer"),
        ({"routed_layers": [2], "hot": ROWS}, "`routed_layers` lists layers 2"),
        ({"routed_layers": [2, 3], "hot": {"1": [0], "2": [1]}}, "covers layers 1-2"),
        ({"1": {"experts": [0], "enabled": False}}, "`experts`, `enabled`"),
        ({"1": [1, 1, 2]}, "lists expert 1 2 times(?!.*bit width)"),
    ],
)
def test_ambiguous_documents_are_refused(select_from_file, content, message):
    with pytest.raises(HotsliceError, match=message):
        select_from_file(content)


def test_keep_selects_the_first_ids_of_a_ranked_subset(select_from_file):
    content = {"kept_experts": {"1": [5, 2, 7, 0, 3], "2": [7, 0, 4, 6, 1]}}
    assert select_from_file(content, keep=2).experts == HOT
    with pytest.raises(HotsliceError, match="cannot fill `keep`"):
        select_from_file(content, keep=6)
    with pytest.raises(HotsliceError, match="Remove `keep`"):
        select_from_file(content, keep=2, invert=True)


def test_a_size_adds_no_unscored_expert(select_from_file):
    assert select_from_file({"1": {"5": 0.7, "2": 0.1}}, keep="1MB").experts == {1: [2, 5]}


def test_a_misleading_file_name_has_a_remedy_that_keeps_the_list(select_from_file):
    with pytest.raises(HotsliceError, match="as they are, rename the file, or name their key"):
        select_from_file(HOT, "for_pruned_model.json")
    assert select_from_file({"keep": HOT}, "for_pruned_model.json").experts == HOT


def test_deep_json_is_refused_with_an_unlimited_stack(tmp_path):
    (tmp_path / "a.json").write_text("[" * 16_000_000)
    program = (
        "from hotslice.selection.selector import Inventory, select_experts\n"
        "select_experts('a.json', Inventory({0: {0: 1}}))"
    )

    def set_limits():
        _, max_stack = resource.getrlimit(resource.RLIMIT_STACK)
        resource.setrlimit(resource.RLIMIT_STACK, (max_stack, max_stack))
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))

    process = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, preexec_fn=set_limits, capture_output=True
    )
    assert b"nested more than 32 deep" in process.stderr


def test_brackets_in_json_strings_are_not_nesting(select_from_file):
    assert select_from_file({"note": '\\"' + "[" * 99, "keep": HOT}).experts == HOT


def test_a_flag_beside_a_keep_list_needs_a_field(select_from_file):
    layers = {1: {"keep": HOT[1], "enabled": True}, 2: {"keep": HOT[2], "enabled": False}}
    with pytest.raises(HotsliceError, match="`keep`, `enabled`"):
        select_from_file(layers)
    assert select_from_file(layers, field="keep").experts == HOT
