"""Takes a field's numbers out of samples: vectors as they are, and images by their channels."""

from collections.abc import Iterator

import numpy as np

from raydl.core import schema, tree, tv_tensors
from raydl.core.columns import Columns, Jagged
from raydl.core.failure import Failure
from raydl.core.tree import Axis, Fields, Path, Tree
from raydl.errors import ArgumentError, DataError
from raydl.imaging import encoded, recognizing
from raydl.imaging.lazy_image import LazyImage, is_no_images
from raydl.imaging.stacked import unstacked
from raydl.sources.statistics.summary import Histogram, Values
from raydl.transforms.decode import Decode
from raydl.transforms.internal.chain import Chain, render_on_the_cpu

_PAD = "_is_pad"


class FieldValues:
    """Finds the values of one field. The padding of its windows is left out."""

    def __init__(self, name: str | int, vectors: bool | None) -> None:
        self.name = name
        self._field = Fields(name)
        self._vectors = vectors
        self._decoding = Chain(Decode(exif=False))
        self._masks: dict[tuple[Path, tuple[object, ...]], str | None] = {}

    def paths_in(self, sample: Tree) -> list[Path]:
        """Raises `ArgumentError` if a sample, or a schema, lacks the field."""
        paths: list[Path] = []
        self._field.replace(sample, lambda path, _: paths.append(path))
        return paths

    def of_columns(self, samples: Columns) -> np.ndarray | None:
        """Returns the vectors of all rows at once, if the field is one plain column."""
        if not samples.is_flat:
            return None
        path, *others = self.paths_in(samples.fields)
        column = tree.get(samples.fields, path)
        if isinstance(column, Jagged) and (column.lengths == column.lengths[0]).all():
            shape = (len(column), column.lengths[0], *column.values.shape[1:])
            column = column.values.reshape(shape)
        if others or not isinstance(column, np.ndarray) or column.dtype.kind not in "biuf":
            return None
        if mask := self._mask_of(path, samples.fields):
            is_pad = samples.fields[mask]
            if not isinstance(is_pad, np.ndarray) or is_pad.shape != column.shape[:2]:
                return None
            column = column[~is_pad.astype(bool)]
        if not column.size or self._is_an_image(path, schema.Array(column.dtype, column.shape[1:])):
            return None
        return _as_vectors(column, column.shape[1:])

    def of_sample(self, sample: Tree) -> list[Values]:
        found: list[Values] = []
        for path in self.paths_in(sample):
            for at, value in self._real_values(sample, tree.get(sample, path), path):
                found += self._numbers(at, value)
        return found

    def _real_values(self, sample: Tree, node: Tree, path: Path) -> Iterator[tuple[Path, Tree]]:
        """Yields the leaves of a node, or the steps of each that are no padding."""
        node = encoded.unwrapped(node)
        mask = self._mask_of(path, sample)
        if mask and np.ndim(sample[mask]) == 1 and _are_steps(node, len(sample[mask])):
            for step, is_pad in zip(node, sample[mask], strict=True):
                if not is_pad:
                    yield path, step
        elif tree.is_branch(node):
            for name, child in tree.children(node):
                yield from self._real_values(sample, child, (*path, name))
        else:
            yield path, node

    def _mask_of(self, path: Path, sample: Tree) -> str | None:
        """Returns the field that marks the padding of the windows at `path`, if there is one."""
        if not isinstance(sample, dict):
            return None
        question = (path, tuple(sample))
        if question not in self._masks:
            names = [name for name in sample if str(name).endswith(_PAD)]
            own = [name for name in names if Fields(name.removesuffix(_PAD)).covers(path)]
            self._masks[question] = max(own, key=len, default=None)
        return self._masks[question]

    def _numbers(self, path: Path, value: Tree) -> list[Values]:
        if value is None or is_no_images(value):
            return []
        kind = schema.kind_of(value)
        if kind == schema.BYTES:
            return [_channels(self._decoded(value))]
        if isinstance(kind, schema.Image):
            return [_channels(_pixels_of(value))]
        if kind == schema.TEXT:
            raise ArgumentError(f"field {tree.dotted(path)!r} holds a string, not numbers.")
        is_typed = tv_tensors.kind_of(value) in ("Image", "Video")
        if is_typed or (isinstance(kind, schema.Array) and self._is_an_image(path, kind)):
            images = unstacked(np.asarray(value) if isinstance(value, list) else value)
            return [_channels(_pixels_of(image)) for _, image in tree.leaves(images)]
        try:
            vectors = np.array(_on_host(value), np.float64)
        except (TypeError, ValueError):
            raise DataError(f"field {tree.dotted(path)!r} is {value!r:.60}, no array") from None
        return [_as_vectors(vectors, vectors.shape)] if vectors.size else []

    def _decoded(self, image: Tree) -> np.ndarray:
        """Returns the HWC pixels that `Decode()` gives."""
        samples = Columns.of_rows([{"image": image}])
        (result,) = self._decoding.run(samples, np.zeros(1, np.uint64), render_on_the_cpu).rows()
        if isinstance(result, Failure):
            raise result.error
        return np.asarray(tree.get(result, ("image",)).array)

    def _is_an_image(self, path: Path, kind: schema.Array) -> bool:
        shape = recognizing.channels_and_sides(kind)
        if shape is None or self._vectors is not None:
            return shape is not None and not self._vectors
        is_a_plane = len(kind.shape) == 2
        has_floats = kind.dtype.startswith("float")
        by_name = recognizing.named_as_vectors(f"{tree.dotted(path)}.{self.name}")
        if by_name is False:
            return True
        if (by_name and (has_floats or is_a_plane)) or (has_floats and is_a_plane):
            return False
        return shape[0] in (1, 3, 4) and recognizing.has_the_looks_of_an_image(kind)


def _are_steps(node: Tree, count: int) -> bool:
    """A plain list holds cameras if each item has the steps, and steps if they do not stack."""
    is_a_sequence = isinstance(node, list) or getattr(node, "ndim", 0) > 0
    if not is_a_sequence or len(node) != count:
        return False
    if isinstance(node, Axis) or not tree.is_branch(node):
        return True
    return not any(map(tree.is_branch, node)) and not all(_are_steps(item, count) for item in node)


def _on_host(value: Tree) -> Tree:
    return value.detach().cpu().double().numpy() if schema.is_tensor(value) else value


def _as_vectors(values: np.ndarray, shape_of_one: tuple[int, ...]) -> np.ndarray:
    return values.reshape(-1, shape_of_one[-1] if shape_of_one else 1)


def _pixels_of(image: Tree) -> np.ndarray:
    return np.asarray(LazyImage.of(image).origin)


def _channels(pixels: np.ndarray) -> Values:
    from PIL import Image

    planes = pixels.transpose(2, 0, 1)
    if pixels.dtype == np.uint8:  # Pillow counts several times as fast as NumPy.
        return Histogram(np.array([Image.fromarray(plane).histogram() for plane in planes]))
    if pixels.dtype == np.uint16:
        return Histogram(np.array([np.bincount(own.ravel(), minlength=1 << 16) for own in planes]))
    return np.array(pixels).reshape(-1, len(planes))
