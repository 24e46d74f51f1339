import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotslice.training.pickles import unpickle

LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
PLAIN = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, database=None)
@given(PLAIN, st.integers(2, 5))
def test_plain_data_reads_as_pickle_wrote_it(value, protocol):
    assert unpickle(pickle.dumps([value, value], protocol)) == [value, value]


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_of_many_frames_and_references(protocol):
    value = [{f"key{i}": (2**33 + i, "x" * (i % 300))} for i in range(2000)] * 2
    assert unpickle(pickle.dumps(value, protocol)) == value
