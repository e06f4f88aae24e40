from collections import abc

from raydl.core import arguments
from raydl.errors import ArgumentTypeError
from raydl.order.streams.iterable import IterableData
from raydl.sources.base import StreamSource


class Iterable(StreamSource):
    """A torch `IterableDataset` or a streaming Hugging Face dataset as a stream.

    `lanes` take the place of a DataLoader's workers, for the whole job. By default there is one,
    or one for every four shards of a Hugging Face dataset. It resumes by the dataset's own
    `state_dict()` where that is exact, and otherwise by replaying.

    Example:
        class Counting(torch.utils.data.IterableDataset):
            def __iter__(self):
                worker = torch.utils.data.get_worker_info()
                return ({"n": n} for n in range(worker.id, 1000, worker.num_workers))

        sources.Iterable(Counting(), lanes=4)
    """

    def __init__(self, dataset: object, lanes: int | None = None) -> None:
        if isinstance(dataset, abc.Iterator) and not hasattr(dataset, "__getitem__"):
            raise ArgumentTypeError(
                f"A {type(dataset).__name__} can be read only once. Put it into the __iter__ of "
                "a torch IterableDataset."
            )
        if isinstance(dataset, str | bytes | type) or not isinstance(dataset, abc.Iterable):
            raise ArgumentTypeError(f"dataset must be an object with __iter__, not {dataset!r}.")
        super().__init__(IterableData(dataset, arguments.optional_integer("lanes", lanes, 1)))
