import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydl.core import columns
from raydl.core.columns import Columns, Jagged, PerSample


def table(lists, dtype=np.int64):
    flat = np.array([value for row in lists for value in row], dtype)
    fields = {
        "n": np.arange(len(lists), dtype=dtype),
        "inner": {
            "ids": Jagged.of(flat, list(map(len, lists))),
            "text": PerSample([*map(str, lists)]),
        },
    }
    return Columns(fields, len(lists))


@given(st.lists(st.lists(st.integers(0, 99), max_size=4), min_size=1, max_size=9), st.data())
def test_cutting_picking_and_joining_act_as_on_a_list_of_rows(lists, data):
    whole, cut = table(lists), data.draw(st.integers(0, len(lists)))
    picked = data.draw(st.lists(st.integers(0, len(lists) - 1)))
    rows = whole.rows()
    assert [row["inner"]["ids"].tolist() for row in rows] == lists
    np.testing.assert_equal(whole[np.array(picked, int)].rows(), [rows[n] for n in picked])
    np.testing.assert_equal(
        columns.join([whole[cut:], whole[:cut]]).rows(), rows[cut:] + rows[:cut]
    )


def test_joining_changes_no_dtype_and_takes_any_structure():
    parts = [table([[1]]), table([[2]], np.float32), Columns.of_rows([(3,)])]
    first, second, third = columns.join(parts).rows()
    assert (first["n"].dtype, second["inner"]["ids"].dtype, third) == (np.int64, np.float32, (3,))
    assert [row["n"].dtype for row in columns.join(parts[:2]).rows()] == [np.int64, np.float32]


@pytest.mark.parametrize("run", [1, 2, 3, 12])
def test_joining_in_an_order_is_joining_and_picking(run):
    chance = np.random.default_rng(run)
    parts = [
        table([[n] * (n % 3) for n in range(start, stop)]) for start, stop in [(0, 5), (5, 24)]
    ]
    parts = [Columns({**p.fields, "grid": chance.random((len(p), 2, 3))}, len(p)) for p in parts]
    runs = np.arange(24).reshape(-1, run)
    for order in (chance.permutation(runs), chance.choice(runs, 3), runs.ravel()[1:], runs[:0]):
        joined = columns.join(parts, order=order.ravel())
        assert len(joined) == order.size
        assert repr(joined.rows()) == repr(columns.join(parts)[order.ravel()].rows())


def test_only_like_vectors_are_laid_end_to_end():
    vectors = [np.arange(2), np.arange(0), np.arange(3)]
    assert Jagged.of_vectors(PerSample(vectors)).offsets.tolist() == [0, 2, 2, 5]
    for odd in (np.zeros(2), np.zeros((1, 2), int), np.array(1), [1], np.ma.array([1]), None):
        assert Jagged.of_vectors(PerSample([*vectors, odd])) is None
    for values in ([], [np.array(["a"])], [np.arange(2, dtype=">i4")]):
        assert Jagged.of_vectors(PerSample(values)) is None
