"""A user's own sources, transforms and collators."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T
from tests.helpers.support import AUGMENT, check_resumes_anywhere, loader, rows


class Squares(sources.Source):
    def __init__(self, fingerprint="v1"):
        self.schema = {"n": int, "square": "float32", "odd": int}
        self.fingerprint = fingerprint
        self._data = self.read = self.chunks = None  # No name of theirs is taken.

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"n": index, "square": index**2, "odd": index % 2}


def test_a_source_splits_casts_and_is_known_to_states():
    train, held_out = Squares().split([0.75, 0.25], stratify="odd")
    assert isinstance(train, sources.Selection) and held_out.column("odd").sum() == 5
    assert sorted([*train.column("n"), *held_out.column("n")]) == list(range(40))
    assert sources.Concat([Squares(), Squares().subset([3])])[40]["square"] == 9
    made = loader(Squares(), 8)
    batch = next(iter(made))
    assert batch["square"].dtype == torch.float32 and batch["square"].equal(batch["n"] ** 2.0)
    assert repr(Squares()) == "Squares(40 samples)" and "float32" in Squares()._repr_html_()
    with pytest.raises(raydl.StateMismatchError, match="v1.*v2"):
        loader(Squares("v2"), 8).load_state_dict(made.state_dict())
    with pytest.raises(ValueError, match="no field 'cube'"):
        loader(Squares(), 8, transform=T.Select("cube"))


class Counted:
    def __init__(self, get=lambda index: {"n": index}, many=None):
        self.get, self.calls = get, Counter()
        self.many = many or (lambda indices: list(map(get, indices)))

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.calls["one"] += 1
        return self.get(index)

    def __getitems__(self, indices):
        self.calls["many"] += 1
        return self.many(indices)


class CountedSource(Counted, sources.Source):
    pass


@pytest.mark.parametrize("kind", [Counted, CountedSource])
def test_a_batch_takes_one_call_of_getitems(kind):
    dataset = kind()
    assert all(batch["n"].equal(batch.indices) for batch in loader(dataset, 4))
    assert dataset.calls == {"many": 3}


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: float(torch.rand(()))])
def test_getitems_that_draws_random_numbers_keeps_the_one_rule(draw):
    def get(index):
        return {"noise": draw()}

    expected = list(map(rows, loader(sources.Function(get, 12), 4)))
    assert list(map(rows, loader(Counted(get), 4))) == expected
    check_resumes_anywhere(lambda: loader(Counted(get), 4), 4, worlds=(4, 2))


def test_getitems_is_not_trusted_where_it_may_differ_from_getitem():
    class Doubled(Counted):
        def __getitem__(self, index):
            return {"n": 2 * index}

    assert all(batch["n"].equal(2 * batch.indices) for batch in loader(Doubled(), 4))
    collated = Counted(lambda n: (n, -n), lambda indices: [np.array(indices), -np.array(indices)])
    for size in (2, 3):
        assert all(b[0].equal(b.indices) and b[1].equal(-b.indices) for b in loader(collated, size))


def test_a_bad_sample_in_getitems_is_found():
    made = loader(Counted(lambda index: {"n": 1 / (index - 5)}), 12, on_error="replace")
    assert next(iter(made)).valid.sum() == 11 and "sample 5: ZeroDivision" in made.stats()


class Noise(T.Transform):
    def __call__(self, sample, rng):
        assert isinstance(rng, np.random.Generator)
        return {**sample, "noise": rng.normal(size=2), "global": random.random()}


class Twice(T.Transform):
    def __call__(self, sample, rng):
        assert sample["image"].shape == (3, 16, 16) and torch.is_tensor(sample["image"])
        flipped = T.RandomHorizontalFlip(1)(sample, rng)
        return {**sample, "flipped": flipped["image"]}


def test_a_transform_keeps_the_one_rule_and_changes_no_other_draw(photos):
    def jitter(label):
        return random.random()

    check_resumes_anywhere(lambda: loader(Squares(), 8, transform=Noise()), 7)
    made = loader(Squares(), 40, transform=[Noise(), T.Rename({"noise": "first"}), Noise()])
    noise = torch.cat([batch[name] for batch in [*made, *made] for name in ("first", "noise")])
    assert len(noise.unique()) == noise.numel()

    (plain,) = loader(photos, 26, transform=[*AUGMENT, T.Map(jitter, "label")])
    (batch,) = loader(photos, 26, transform=[Noise(), *AUGMENT, Twice(), T.Map(jitter, "label")])
    assert batch["image"].equal(plain["image"]) and batch["label"].equal(plain["label"])
    assert batch["flipped"].equal(batch["image"].flip(3))


def test_a_transform_s_mistakes_name_it():
    class Forgetful(T.Transform):
        def __call__(self, sample, rng):
            pass

    with pytest.raises(raydl.SampleError, match=r"transform\[0\], Forgetful: .*returned None"):
        list(loader(Squares(), 8, transform=Forgetful()))
    with pytest.raises(TypeError, match=r"Write Noise\("):
        loader(Squares(), 8, transform=Noise)


class Summary(collate.Collator):
    def __call__(self, values):
        lengths = torch.tensor([len(value) for value in values])
        return {"lengths": lengths, "half": lengths.bfloat16(), "note": ["a", random.random()]}


def summarized(per_shard):
    table = sources.Table({"ids": [[1] * (n % 5) for n in range(32)], "n": range(32)})
    options = {"sampler": samplers.Blocks(lanes=2), "readers": raydl.Readers(per_shard=per_shard)}
    with loader(table, 8, collate={"ids": Summary()}, **options) as made:
        batches = list(made)
    assert all(batch["ids"]["lengths"].equal(batch["n"] % 5) for batch in batches)
    assert all(batch["ids"]["half"].dtype == torch.bfloat16 for batch in batches)
    return [batch["ids"]["note"] for batch in batches]


def test_a_collator_gets_a_field_s_values_and_seeded_generators(photos):
    class Stack(collate.Collator):
        def __call__(self, values):
            return torch.stack(values)

    assert summarized(0) == summarized(0)
    (plain,) = loader(photos, 26, transform=AUGMENT)
    for how in (Stack(), {"image": Stack()}):
        assert rows(next(iter(loader(photos, 26, transform=AUGMENT, collate=how)))) == rows(plain)


def test_a_collator_sees_the_whole_slice_of_readers_that_divide_it(cluster):
    assert summarized(2) == summarized(0)


def test_built_in_ones_have_the_same_interfaces(photos):
    assert isinstance(photos, sources.Source) and isinstance(collate.Padded(), collate.Collator)
    assert all(isinstance(step, T.Transform) for step in AUGMENT)
    sample = photos[0]
    for step in AUGMENT:
        sample = step(sample, np.random.default_rng(0))
    assert sample["image"].shape == (3, 16, 16) and sample["label"] == 0
