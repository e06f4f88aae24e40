"""`Map(batched=True)` with chosen columns, and with random numbers."""

import functools
import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.core.columns import Columns, Jagged, PerSample
from raydl.transforms.internal.chain import Chain
from tests.helpers.support import encode, loader, photo, shards

ROWS = [{"item": n, "history": list(range(n % 3)), "tags": ["a"] * (n % 2)} for n in range(24)]
TABLE = sources.Table(pa.Table.from_pylist(ROWS))
LISTS = {"history": collate.List(), "tags": collate.List()}
on_columns_and_rows = pytest.mark.parametrize("source", [TABLE, ROWS], ids=["columns", "rows"])


def draw(columns, rng):
    return {"drawn": np.column_stack([rng.integers(0, 10**9, 2), rng.random(), rng.normal()])}


def drawing(source, function=draw, before=(), **options):
    step = T.Map(function, batched=True, columns=["item"])
    return loader(source, 6, transform=[*before, step], collate=LISTS, **options)


def drawn(batches):
    return torch.cat([batch["drawn"] for batch in batches])


def generator(rows=50_000):
    return T.RowGenerator(np.arange(rows, dtype=np.uint64), 0)


@on_columns_and_rows
def test_the_function_gets_only_its_columns_and_the_others_stay(source):
    def doubled(columns):
        assert list(columns) == ["item"]
        return {"twice": 2 * columns["item"]}

    for batch, plain in zip(
        drawing(source, doubled), loader(source, 6, collate=LISTS), strict=True
    ):
        assert list(batch) == ["item", "history", "tags", "twice"]
        assert batch["twice"].equal(2 * plain["item"])
        assert repr(batch["tags"]) == repr(plain["tags"])
        assert repr(batch["history"]) == repr(plain["history"])


def test_other_columns_are_neither_copied_nor_split_into_rows():
    ragged = Jagged.of(np.arange(3), [1, 2])
    fields = {"n": np.arange(2), "ragged": ragged, "tags": PerSample([["a"], []]), "x": np.ones(2)}
    step = T.Map(lambda columns: {"n": columns["n"] + 1}, batched=True, columns="n")
    after = Chain(step).run(Columns(fields, 2), np.zeros(2, np.uint64), None).fields
    assert after["n"].tolist() == [1, 2]
    assert all(after[name] is fields[name] for name in ("ragged", "tags", "x"))


def test_images_in_other_columns_stay_unrendered_and_keep_their_boxes():
    rows = [{"image": encode(photo()), "boxes": [[1.0, 2, 11, 12]], "n": 1}]
    step = T.Map(lambda columns: {"n": columns["n"] + 1}, batched=True, columns=["n"])
    steps = [T.Decode(boxes="boxes"), step, T.RandomHorizontalFlip(1)]
    assert Chain(steps).decoded_for_good()
    (batch,) = loader(rows, 1, transform=steps)
    assert batch["boxes"].tolist() == [[[53, 2, 63, 12]]]
    assert batch["n"].tolist() == [2]


def test_draws_are_the_same_on_any_world_for_columns_and_rows_and_after_a_resume():
    expected = drawn(drawing(TABLE))
    assert len(expected[:, 0].unique()) == len(ROWS)
    assert drawn(drawing(ROWS)).equal(expected)
    for world in (2, 3):
        steps = zip(*shards(drawing(TABLE), world), strict=True)
        assert drawn(batch for step in steps for batch in step).equal(expected)

    first = drawing(TABLE)
    next(iter(first))
    resumed = drawing(TABLE)
    resumed.load_state_dict(first.state_dict())
    assert drawn(resumed).equal(expected[6:])
    assert not drawn(resumed).eq(expected).any()  # The next epoch.
    assert not drawn(drawing(TABLE, seed=1)).eq(expected).any()


@on_columns_and_rows
def test_a_bad_row_changes_no_other_rows_draws(source):
    def picky(columns, rng):
        assert 7 not in columns["item"]
        return draw(columns, rng)

    batches = list(drawing(source, picky, on_error="replace"))
    assert sum(batch.valid.sum() for batch in batches) == len(ROWS) - 1
    assert drawn(batches).equal(drawn(drawing(source)))


def test_each_map_draws_apart():
    earlier = T.Map(lambda c, rng: {"early": draw(c, rng)["drawn"]}, batched=True, columns=[])
    batch = next(iter(drawing(TABLE, before=[earlier])))
    assert not batch["early"].eq(batch["drawn"]).any()


def test_drawing_changes_no_other_steps_draws():
    def later(first):
        second = T.Map(lambda sample: {**sample, "drawn": np.random.rand()})
        steps = [T.Map(first, batched=True, columns=["item"]), second]
        return drawn(loader(TABLE, 6, transform=steps, collate=LISTS))

    assert later(draw).equal(later(dict))


def test_the_distributions_are_right_and_calls_and_entries_are_independent():
    rng = generator()
    uniform = rng.random(2)
    normal = rng.normal()
    whole = rng.integers(-2, 3)
    assert uniform.min() >= 0 and uniform.max() < 1
    assert np.allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.01)
    for point in (-2, -1, 0, 0.5, 2):
        assert abs((normal < point).mean() - (1 + math.erf(point / math.sqrt(2))) / 2) < 0.01
    assert np.allclose(np.bincount(whole + 2) / len(whole), [0.2] * 5, atol=0.01)
    series = [*uniform.T, normal, whole, rng.random(), np.roll(normal, 1)]
    assert np.allclose(np.corrcoef(series), np.eye(len(series)), atol=0.02)


def test_shapes_and_bounds():
    assert np.array_equal(generator(4).normal(5, 7)[:, :2, :3], generator(4).normal(2, 3))
    assert generator(3).integers([1, 5, 9], [2, 6, 10], 3).tolist() == [[1] * 3, [5] * 3, [9] * 3]
    assert len(set(np.sign(generator(64).integers(-(2**63), 2**63 - 1)))) == 2
    with pytest.raises(ValueError, match="above low"):
        generator(3).integers(2, 2)
    for high in (2.5, [3, 4], 2**63):
        with pytest.raises(TypeError, match="high must be an int64"):
            generator(3).integers(0, high)


class Layer(torch.nn.Module):
    def forward(self, columns, generator):
        return {"got": [type(generator).__name__] * len(columns["item"])}


def tell(columns, given):
    return {"got": [type(given).__name__] * len(columns["item"])}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (tell, "RowGenerator"),
        (Layer(), "RowGenerator"),
        (lambda columns, *, rng: tell(columns, rng), "RowGenerator"),
        (lambda columns, factor=2, rng=None: tell(columns, rng), "RowGenerator"),
        (lambda columns, factor=2: tell(columns, factor), "int"),
        (lambda columns, *more: tell(columns, more), "tuple"),
        (functools.partial(tell, given=2.0), "float"),
    ],
)
def test_a_parameter_with_a_value_of_its_own_keeps_it(function, expected):
    assert next(iter(drawing(TABLE, function)))["got"] == [expected] * 6


def test_mistakes_name_the_way_out():
    with pytest.raises(ValueError, match=r"no column 'iten'.*'item'"):
        loader(TABLE, 6, transform=T.Map(dict, batched=True, columns=["iten"]))
    with pytest.raises(ValueError, match="Rename"):
        loader([(1, 2)], 1, transform=T.Map(dict, batched=True, columns=["item"]))
    with pytest.raises(ValueError, match="batched=True"):
        T.Map(dict, columns=["item"])
    with pytest.raises(raydl.RaydlError, match="second parameter, rng"):
        list(drawing(TABLE, lambda columns: {"x": np.random.rand(len(columns["item"]))}))
