"""The generated README.md, as huggingface_hub parses it."""

import pytest
from huggingface_hub import ModelCard

from testbed.checkpoints import write_glm_pair
from testbed.stages import run_target
from tests.pipeline.conftest import hub

__all__ = ["hub"]

KEPT = {1: [0, 1, 2], 2: [3, 4, 5]}


@pytest.fixture
def pair(tmp_path):
    return write_glm_pair(tmp_path / "private", model_type="synthetic")


def test_the_card_has_the_origin_the_counts_and_the_licence(pair, hub, prune):
    text = "---\r\nlicense: other # see below\r\nlicense_name: 'glm-5'\r\n---\r\n# Mine"
    (pair.source / "README.md").write_bytes(text.encode("utf-8-sig"))
    (pair.source / "LICENSE").write_text("The terms.")
    commits = hub.publish("org/source", pair.source), hub.publish("org/other", pair.reference)
    model = prune("org/source", KEPT, export={"replace": {"*.experts": "org/other"}}).pruned

    card = ModelCard.load(model / "README.md")
    assert card.data.base_model == ["org/source", "org/other"]
    assert (card.data.license, card.data.license_name) == ("other", "glm-5")
    assert "keeps 3 of its 8 routed experts" in card.text
    assert f"`org/source` at commit `{commits[0]}`" in card.text
    assert (
        f"| `model.layers.{{1-2}}.mlp.experts` | `org/other` at commit `{commits[1]}`" in card.text
    )
    assert "`LICENSE`" in card.text
    assert (model / "README.source.md").read_bytes() == text.encode("utf-8-sig")


def test_the_card_has_no_local_path_and_no_markup_of_the_checkpoint(pair, tmp_path, prune):
    (pair.source / "README.md").write_text('---\nlicense: mit`<script>"\nbase_model: a/b\n---\n')
    first = prune(pair.source, KEPT, export={"replace": {"*.experts": pair.reference}}).pruned
    second = run_target("export", source=first, results=tmp_path / "second").exported
    for model in (first, second):
        card = ModelCard.load(model / "README.md")
        assert (card.data.base_model, card.data.license) == (None, "mit")
        assert not any(text in card.content for text in (tmp_path.name, "private`", "<script"))
    assert (second / "README.source-2.md").read_text() == (first / "README.md").read_text()
    assert (second / "README.source.md").read_text() == (pair.source / "README.md").read_text()
