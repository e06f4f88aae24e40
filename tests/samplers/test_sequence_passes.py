"""`Sequences`: one exact pass, and the compiled jump."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydl import samplers
from raydl.imaging import native
from raydl.samplers.sequence_schedule import Player
from tests.helpers.support import check_resumes_anywhere, loader

LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=20)


@given(LENGTHS, st.integers(1, 6), st.booleans())
def test_one_pass_plays_every_frame_once_and_in_order(lengths, size, shuffle):
    sampler = samplers.Sequences(lengths, shuffle, repeat=False)
    made = loader(range(sum(lengths)), size, sampler=sampler)
    batches, firsts = list(made), set(np.cumsum([0, *lengths]))
    assert len(batches) == len(made.plan()) and all(batch.valid.any() for batch in batches)
    real = [batch.indices[batch.valid].tolist() for batch in batches]
    assert real == [indices.tolist() for indices in made.plan()]
    assert sorted(index for step in real for index in step) == list(range(sum(lengths)))
    for before, batch in zip([None, *batches], batches, strict=False):
        assert batch.global_size == batch.valid.sum()
        for row in np.flatnonzero(batch.valid):
            assert batch.first[row] == (int(batch.indices[row]) in firsts)
            assert batch.first[row] or batch.indices[row] == before.indices[row] + 1


def test_one_pass_resumes_on_any_world():
    sampler = samplers.Sequences([3, 1, 4, 1, 5, 9, 2, 6, 5, 3], repeat=False)
    check_resumes_anywhere(lambda: loader(range(39), 8, sampler=sampler), 14)


@pytest.mark.skipif(not native.IS_BUILT, reason="needs the compiled kernels")
@given(LENGTHS, st.integers(1, 6), st.booleans(), st.integers(1, 300), st.integers(0, 9))
def test_the_compiled_jump_lands_where_playing_does(lengths, size, shuffle, step, seed):
    epoch = samplers.Epoch(0, sum(lengths), min(size, len(lengths)), seed)
    played, jumped = (Player(np.array(lengths), epoch, shuffle) for _ in range(2))
    expected = [played.batch(each) for each in range(step + 30)][step:]
    jumped._jump_to(step)
    np.testing.assert_equal([jumped.batch(each) for each in range(step, step + 30)], expected)
