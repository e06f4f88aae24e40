from collections.abc import Sequence
from typing import Any

import numpy as np

from raydl.core.strings import Strings
from raydl.errors import ArgumentTypeError
from raydl.formats.concat import ConcatData
from raydl.sources.base import BuiltInSource, common_classes, data_of
from raydl.sources.map_style import as_source


class Concat(BuiltInSource):
    """Sources one after another. Each sample gains `domain`, the number of its source.

    Example:
        both = sources.Concat([real, synthetic])
        raydl.Loader(both, global_batch_size=64, sampler=samplers.Domains(both))
    """

    def __init__(self, sources: Sequence[object]) -> None:
        if not isinstance(sources, list | tuple) or not sources:
            raise ArgumentTypeError(f"Concat takes a list of sources, not {sources!r}.")
        self._parts: list[Any] = [as_source(source) for source in sources]
        self.sizes = [len(part) for part in self._parts]
        super().__init__(ConcatData(list(map(data_of, self._parts))))
        if (classes := common_classes(self._parts)) is not None:
            self.classes = classes

    @property
    def labels(self) -> np.ndarray | None:
        """Those of all the sources, if each has them."""
        labels = [part.labels for part in self._parts]
        return None if any(own is None for own in labels) else np.concatenate(labels)

    @property
    def paths(self) -> Sequence[str]:
        """Those of all the sources, if each has them."""
        return Strings.of(path for part in self._parts for path in part.paths)
