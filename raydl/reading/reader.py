"""Read, transform, collate."""

from raydl.buffers import BufferPool
from raydl.collate.stacking import Mismatch
from raydl.errors import ArgumentError
from raydl.failure import Failure
from raydl.randomness import key
from raydl.reading.recipe import Recipe
from raydl.reading.rendering import Rendering
from raydl.samplers.slicing import Ticket
from raydl.tree import Tree
from raydl.user_code import borrowed_globals, seed_globals

_IDLE_BUFFERS = 16


class Reader:
    """Produces the batch of any ticket, and the same one again if asked twice."""

    def __init__(self, recipe: Recipe, threads: int) -> None:
        self._recipe = recipe
        self._render = Rendering(threads)
        self._buffers = BufferPool(_IDLE_BUFFERS)

    def read(self, ticket: Ticket) -> Tree:
        recipe = self._recipe
        keys = recipe.sample_keys(ticket)
        raw = recipe.source._read(ticket.indices, keys)
        samples = recipe.chain.run(raw, keys.tolist(), self._render)
        for index, sample in zip(ticket.indices.tolist(), samples, strict=True):
            if isinstance(sample, Failure):
                raise recipe.source._error(index, sample)
        if columns := recipe.meta_columns(ticket):
            samples = [
                _with_fields(sample, {name: column[row] for name, column in columns.items()})
                for row, sample in enumerate(samples)
            ]
        return self._collate(samples, ticket)

    def close(self) -> None:
        self._render.close()

    def _collate(self, samples: list[Tree], ticket: Ticket) -> Tree:
        collation = self._recipe.collation
        if collation.function:
            with borrowed_globals():
                seed_globals(key("collate", self._recipe.seed, *ticket.at, ticket.positions[0]))
                return collation(samples, self._buffers)
        try:
            return collation(samples, self._buffers)
        except Mismatch as error:
            index = int(ticket.indices[error.item])
            file = self._recipe.source._file(index)
            where = f" ({file})" if file else ""
            raise ArgumentError(
                f"Cannot make a batch: sample {index}{where} {error.problem}"
            ) from None


def _with_fields(sample: Tree, fields: dict[str, object]) -> Tree:
    return {**sample, **fields} if isinstance(sample, dict) else (*sample, *fields.values())
