import subprocess
import sys

import pytest

from hotslice import HotsliceError
from hotslice.selection.inventory import Inventory
from hotslice.selection.selector import select_experts

HOT = {1: [2, 5], 2: [0, 7]}
IDS = {"1": [5, 2], "2": [7, 0]}
COLD = {"1": [0, 1, 3, 4, 6, 7], "2": [1, 2, 3, 4, 5, 6]}
MASK = [[0, 0, 1, 0, 0, 1, 0, 0], [1, 0, 0, 0, 0, 0, 0, 1]]
COUNTS = [[3, 0, 40, 1, 9, 70, 2, 2], [50, 1, 1, 0, 4, 12, 7, 90]]
RANKING = {"1": [5, 2, 0, 1, 3, 4, 6, 7], "2": [7, 0, 6, 5, 4, 3, 2, 1]}
TWO = {"keep": 2}
SCORED = "1,5,70\n1,2,40\n1,4,9\n2,7,90\n2,0,50\n2,1,1\n"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (IDS, {}),
        ({"layer_1": [5, 2], "model.layers.2.mlp": ["7", 0.0]}, {}),
        ({**IDS, "0": [], "note": "mine", "meta": {"seed": 1}}, {}),
        ({"experts": IDS, "shared_experts": False}, {}),
        ({"hotExperts": IDS, "cold": COLD, "experts_per_layer": {"1": 2, "2": 2}}, {}),
        ({"1": {"kept": [5, 2], "keep": 2}, "2": {"kept": [7, 0], "keep": 2}}, {}),
        ({"code": {"keep": IDS}, "math": {"keep": COLD}}, {"field": "code.keep"}),
        ({"code": {"keep": IDS}, "math": {"keep": COLD}}, {"field": "code"}),
        ([{"layer": 1, "keep": [5, 2]}, {"layer": 2, "keep": [7, 0]}], {}),
        ([{"layer": n, "expert": e} for n in HOT for e in HOT[n]], {}),
        ([[5, 2], [7, 0]], {}),
        ([[], [5, 2], [7, 0]], {}),
        (MASK, {}),
        ([[float(flag) for flag in row] for row in MASK], {}),
        ({"1": {"2": True, "5": True, "6": False}, "2": {"0": True, "7": True}}, {}),
        ({"dropped": COLD}, {"invert": True}),
        (COLD, {"invert": True}),
        (RANKING, TWO),
        ({"top_by_count": RANKING}, TWO),
        (COUNTS, TWO),
        ([[0] * 8, *COUNTS], TWO),
        ({"scores": {"1": {"5": 0.5, "2": 0.25, "3": 0.1}, "2": {"7": 2, "0": 1}}}, TWO),
        (
            {"layers": {str(n + 1): {"cnt": [1] * 8, "sal": COUNTS[n]} for n in (0, 1)}},
            {"keep": 2, "field": "sal"},
        ),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.YAML"])
def test_documents(select_from_file, name, content, options):
    assert select_from_file(content, name, **options).experts == HOT


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("layer,expert\n1,5\n1,2\n2,7\n2,0\n", {}),
        ("\ufeffsep=;\r\nMy run;\r\n\r\nExpert ID; Layer\r\n5;1\r\n2;1\r\n;\r\n7;2\r\n0;2\r\n", {}),
        ("layer,expert\n1E+00,5.0\n1,2\n2,7\n2,0\n", {}),
        ("layer  expert\n1 5\n1 2\n2 7\n2 0", {}),
        ('layer,experts\n1,"[5, 2]"\n2,7 0\n', {}),
        ("layer,experts\n1,5,2\n2,7,0\n", {}),
        ("layer\te0\te1\n1\t5\t2\n2\t7\t0\n", {}),
        ("layer,expert,keep\n1,5,TRUE\n1,2,TRUE\n1,3,FALSE\n2,7,TRUE\n2,0,TRUE\n", {}),
        ("layer,expert,tier\n1,5,hot\n1,2,hot\n1,3,cold\n2,7,hot\n2,0,hot\n", {}),
        ("0,0,1,0,0,1,0,0\n1,0,0,0,0,0,0,1\n", {}),
        (f"layer_id,expert_id,count\n{SCORED}Total,,260\n", TWO),
        ("layer;expert;score\n1;5;0,7\n1;2;0,25\n1;4;0,1\n2;7;1,5\n2;0;1\n", TWO),
        ("layer,expert,rank\n1,4,3\n1,5,1\n1,2,2\n2,7,1\n2,0,2\n2,1,3\n", TWO),
        ("layer,expert,bytes\n1,5,100\n1,2,100\n2,7,100\n2,0,100\n", {"field": "expert"}),
        ("pos,layer,n,e0,e1\n0,1,2,5,2\n0,2,2,7,0\n1,1,2,5,1\n2,1,2,2,5\n1,2,1,7,-1\n", TWO),
        ("token,layer,expert\n0,1,5\n1,1,5\n2,1,2\n3,1,2\n4,1,0\n0,2,7\n1,2,0\n", TWO),
        ("layer,0,1,2,3,4,5,6,7\n1,3,0,40,1,9,70,2,2\n2,50,1,1,0,4,12,7,90\n", TWO),
    ],
)
def test_tables(select_from_file, text, options):
    assert select_from_file(text, "a.csv", **options).experts == HOT


def test_yaml_numbers_are_decimal(select_from_file):
    wide = Inventory({1: dict.fromkeys(range(16), 1)})
    assert select_from_file("1:\n  - 010\n", "a.yml", wide).experts == {1: [10]}
    assert select_from_file("1: {3: 1e-3, 4: 2e-3}", "a.yml", wide, keep=1).experts == {1: [4]}


def test_one_layer_and_mtp_names(select_from_file):
    assert select_from_file({"keep": [5, 1], "layer": 3}).experts == {3: [1, 5]}
    assert select_from_file({"mtp.layers.0.mlp": [4]}).experts == {3: [4]}


def test_every_id_in_ascending_order_is_a_selection_until_keep_is_set(select_from_file):
    assert select_from_file({"1": list(range(8))}).experts == {1: list(range(8))}
    assert select_from_file({"1": list(range(8))}, keep=3).experts == {1: [0, 1, 2]}


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.json", {"1": [8, 9, 2]}, {}, "layer 1 has no expert 8-9.*0-7"),
        ("a.json", {"0": [1]}, {}, "no experts in layer 0.*1-3"),
        ("a.json", IDS, {"skip_layers": [7]}, "skip_layers.*layer 7.*1-3"),
        ("a.json", {"1": []}, {}, "selects no experts"),
        ("a.json", '{"1": [1], "1": [2]}', {}, "given twice"),
        ("a.yaml", "1: [1]\n'1': [2]", {}, "given twice"),
        ("a.json", {"1": [1], "layer_1": [2]}, {}, "layer 1 is given twice"),
        ("a.json", {"1": [1], "layre_2": [2]}, {}, "'layre_2' is not a layer"),
        ("a.json", {"1": [1, 1]}, {}, "expert 1 2 times"),
        ("a.json", {"1": [1, None]}, {}, "layer 1 has an empty value"),
        ("a.json", {"1": {"keep": [1]}, "2": {"kep": [1]}}, {}, "layer '2' has no 'keep'"),
        ("a.json", '{"1": [1,\n 2', {}, "line 2, column 3"),
        ("a.yaml", "1: [1\n2: 3", {}, "line 2"),
        ("a.json", '{"1": [1]}'.encode("utf-16"), {}, "Save it as UTF-8"),
        ("a.xlsx", b"PK", {}, r"\.csv"),
        ("a.json", {"1": 4, "2": 6}, {}, "a count or a bit width"),
        ("a.json", {"budget": 6, "keep": [4, 2]}, {}, "budget"),
        ("a.json", {"1": [4, 3, 3]}, {}, "bit width"),
        ("a.json", {"1": [4, 3, 3, 4, 2, 2, 3, 4]}, TWO, "bit width"),
        ("a.json", [{"layer_id": 1, "devices": [{"expert": [1]}]}], {}, "placement"),
        ("a.json", [[1, 5], [1, 2], [2, 7], [2, 0], [2, 1]], {}, "unlabelled"),
        ("a.json", [[1, 5], [2, 7]], {}, "unlabelled"),
        ("a.json", [[1, 2, 3]], {}, "1 rows.*2 MoE layers"),
        ("a.json", COUNTS, {}, "a score for each expert.*Set `keep`"),
        ("a.json", {"1": [0.5, 0.25]}, TWO, "2 values for 8 experts"),
        ("a.json", '{"1": {"0": NaN}}', TWO, "finite"),
        ("a.json", RANKING, {}, "a ranking.*Set `keep`"),
        ("a.json", {**RANKING, "2": [7, 7, 6, 5, 4, 3, 2, 1]}, TWO, "expert 7 2 times"),
        ("a.json", HOT, TWO, "Remove `keep`"),
        ("a.json", {"cnt": COUNTS, "sal": COUNTS}, TWO, "`field` to one of: `cnt`, `sal`"),
        ("a.json", {"tier_b": IDS}, {}, "`field` to one of: `tier_b`"),
        ("a.json", {"keep": IDS}, {"field": "kep"}, "names no entry.*`keep`"),
        ("a.json", {"pruned_experts": IDS}, {}, "invert: true"),
        ("a.json", {"not_kept": IDS}, {}, "invert: true"),
        ("a.json", {"keep": IDS, "drop": COLD}, {"field": "drop"}, "invert: true"),
        ("a.json", {"action": "prune", "experts": IDS}, {}, "invert: true"),
        ("drop-list.json", IDS, {}, "invert: true"),
        ("a.csv", "layer,dropped_expert\n1,5\n", {}, "invert: true"),
        ("a.csv", "layer,expert,drop\n1,5,1\n1,4,0\n", {}, "invert: true"),
        ("a.csv", "layer,expert,action\n1,5,drop\n", {}, "invert: true"),
        ("a.csv", "Experts to remove\nlayer,expert\n1,5\n", {}, "invert: true"),
        ("a.csv", "layer,expert,note\n1,5,fine\n1,4,to be removed\n", {}, "invert: true"),
        ("a.json", {"layers.1.dropped": [4]}, {}, "invert: true"),
        ("a.csv", "layer,expert\n# note\n1,4\n#DIV/0!,5\n", {}, "line 4.*DIV/0"),
        ("a.txt", "1 5\n2 7\n", {"invert": True}, "unlabelled"),
        ("a.csv", "1,5,2\n2,7,0\n", {}, "first column could be layers"),
        ("a.csv", "layer,keep\n1,5\n2,4\n", {}, "looks like a count"),
        ("a.csv", "layer,experts\n1,5\n2,4\n", {}, "looks like a count"),
        ("a.csv", "layer,expert,bits\n1,5,4\n", TWO, "bit width"),
        ("a.csv", "layer,expert\n1,5\n1,9\n", {}, "line 3.*no expert 9.*0-7"),
        ("a.csv", "layer,expert,count\n1,5,2\n1,5,3\n", TWO, "line 3.*given twice"),
        ("a.csv", 'layer,expert,count\n1,5,"1,234"\n1,4,99\n', TWO, "line 2.*thousands"),
        ("a.csv", "layer,expert,count\n1,5,\n", TWO, "line 2.*not a number"),
        ("a.csv", "layer,expert,score\n1,5,0,5\n", TWO, "line 2.*4 cells"),
        ("a.csv", "layer,expert,hits,weight\n1,5,3,0.5\n", TWO, "`hits`, `weight`"),
    ],
)
def test_refusals(select_from_file, name, content, options, message):
    with pytest.raises(HotsliceError, match=message):
        select_from_file(content, name, **options)


def test_a_missing_file_is_named(inventory, tmp_path):
    with pytest.raises(HotsliceError, match=r"no file at .*absent\.json"):
        select_experts(str(tmp_path / "absent.json"), inventory)


def test_json_imports_no_heavy_library(tmp_path):
    (tmp_path / "a.json").write_text('{"0": [0]}')
    (tmp_path / "b.json").write_text('[{"layer": 0, "expert": 0}]')
    program = (
        "import sys; from hotslice.selection.selector import Inventory, select_experts\n"
        "for path in sys.argv[1:]: select_experts(path, Inventory({0: {0: 1}}))\n"
        "assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *tmp_path.iterdir()], check=True)


@pytest.mark.parametrize(
    ("content", "name", "field"),
    [
        ({"mode": "drop", "selected": COLD}, "a.json", None),
        ({"selected": COLD}, "drop.json", None),
        ({"drop": {"selected": COLD}}, "a.json", "drop"),
    ],
)
def test_experts_selected_to_be_dropped_are_not_kept(select_from_file, content, name, field):
    with pytest.raises(HotsliceError, match="invert: true"):
        select_from_file(content, name, field=field)
    assert select_from_file(content, name, field=field, invert=True).experts == HOT


@pytest.mark.parametrize("key", ["not_pruned", "neverDrop", "not_to_remove"])
def test_experts_with_a_negated_drop_keyword_are_no_drop_list(select_from_file, key):
    with pytest.raises(HotsliceError, match=f"`field` to one of: `{key}`"):
        select_from_file({key: IDS}, invert=True)
    assert select_from_file({key: IDS}, field=key).experts == HOT
    assert select_from_file(IDS, f"{key}.json").experts == HOT
