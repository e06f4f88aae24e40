from collections import Counter

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from raydl import samplers
from tests.helpers.sampler_cases import case
from tests.samplers.test_samplers import drawn, plan


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 5))
@example(100, 2, 3)
@example(100, 5, 3)
@example(15, 12, 3)
def test_copies_are_counted_and_never_neighbours(size, batch_size, times):
    batches = list(plan(samplers.Repeated(times), size, batch_size))
    assert sum(map(len, batches)) == size and len(batches) == -(-size // batch_size)
    assert all(np.diff(batch).all() for batch in batches)
    assert np.bincount(np.concatenate(batches)).max() <= times
    whole_rounds = batches[: size // batch_size // times * times]
    assert set(Counter(i for batch in whole_rounds for i in batch).values()) <= {times}


def test_copies_share_a_batch_where_they_fit():
    for batch in plan(samplers.Repeated(3), 300, 24):  # The last has 12 rows.
        assert set(Counter(batch).values()) == {3}
    for batch in plan(samplers.Repeated(3), 3072, 1024):
        assert Counter(Counter(batch).values()) == {3: 341, 1: 1}


def test_the_picture_in_the_docstring():
    letters = {}
    picture = "    ".join(
        " ".join(letters.setdefault(index, chr(97 + len(letters))) for index in batch)
        for batch in plan(samplers.Repeated(), 28, 7)
    )
    assert picture in samplers.Repeated.__doc__


def test_epochs_draw_other_samples():
    counts = np.bincount(drawn(samplers.Repeated(), 60, 12, epochs=60), minlength=60)
    assert counts.min() > 20 and counts.max() < 110


def test_each_copy_has_draws_of_its_own():
    batch = next(iter(case("repeated")))
    assert len(set(batch["index"].tolist())) == 4 and len(batch["noise"].unique(dim=0)) == 8
