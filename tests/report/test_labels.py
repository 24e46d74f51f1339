from hypothesis import given
from hypothesis import strategies as st

from hotslice.report.labels import shorten_paths

PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=4).map(lambda p: "/" + "/".join(p))


def test_a_path_keeps_only_the_components_that_distinguish_it():
    paths = ["/home/me/code/train.jsonl", "/home/me/chat/train.jsonl", "/home/me/legal"]
    assert list(shorten_paths(paths).values()) == ["code/train.jsonl", "chat/train.jsonl", "legal"]


@given(st.lists(PATHS))
def test_distinct_paths_have_distinct_suffixes(paths):
    names = shorten_paths(paths)
    assert len(set(names.values())) == len(set(paths))
    assert all(path.endswith(name) for path, name in names.items())
