import re

from testbed.families import save_tiny
from testbed.project import Project


def test_every_example_runs_and_prints_what_the_page_shows(
    tmp_path, monkeypatch, pytestconfig, capsys
):
    save_tiny("granitemoe", tmp_path / "my-model")
    Project(tmp_path, source=tmp_path / "my-model", assignment="all").run()
    monkeypatch.chdir(tmp_path)

    page = (pytestconfig.rootpath / "docs" / "weight-checker.md").read_text()
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)

    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
    assert len(names["downloaded"]) == 72
