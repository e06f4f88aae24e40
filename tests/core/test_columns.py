import numpy as np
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
