"""One image of a sample, with the fields that are bound to it, as a small sample of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from raydl.core import tree
from raydl.core.columns import Row
from raydl.core.failure import Failure, attempt
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.followers import Follower, as_picture, prefixed
from raydl.imaging.picture import is_no_images

IMAGE = "image"


class Scene(NamedTuple):
    values: dict[str, Any]  # The picture is under `IMAGE`, whatever its field is called.
    paths: dict[str, Path]  # Where each came from.

    def put_back(self, sample: Tree, values: dict[str, Any]) -> Tree:
        for name, path in self.paths.items():
            sample = tree.update(sample, path, lambda _, new=values[name]: new)  # type: ignore[misc]
        return sample


def scenes_of(sample: Tree, fields: Fields) -> list[Scene]:
    found: list[tuple[Path, Any]] = []
    fields.replace(sample, lambda path, part: found.extend(tree.leaves(part, path)))
    bound = [(path, leaf) for path, leaf in tree.leaves(sample) if isinstance(leaf, Follower)]
    scenes = []
    for image_path, value in found:
        if is_no_images(value):
            continue
        try:
            picture = as_picture(value)
        except ArgumentError as error:
            raise prefixed(f"field {tree.dotted(image_path)!r}", error) from None
        scene = Scene({IMAGE: picture}, {IMAGE: image_path})
        for path, leaf in bound:
            if picture.leader and leaf.leader == picture.leader and path != image_path:
                name = next((part for part in path[::-1] if isinstance(part, str)), IMAGE)
                name = tree.dotted(path) if name in scene.paths else name
                scene.values[name], scene.paths[name] = leaf, path
        scenes.append(scene)
    return scenes


def on_scenes(
    samples: list[Row],
    fields: Fields,
    run: Callable[[list[Scene], list[int]], list[Any]],
    merge: Callable[[Scene, Tree, Any], Tree] = Scene.put_back,
) -> list[Row]:
    """`run` gets all scenes and the row of each. `merge` puts one of its results in its sample."""
    found = [s if isinstance(s, Failure) else attempt(scenes_of, s, fields) for s in samples]
    rows = [row for row, own in enumerate(found) if isinstance(own, list) for _ in own]
    scenes = [scene for own in found if isinstance(own, list) for scene in own]
    merged = [own if isinstance(own, Failure) else s for s, own in zip(samples, found, strict=True)]
    for row, scene, result in zip(rows, scenes, run(scenes, rows), strict=True):
        if not isinstance(merged[row], Failure):
            is_bad = isinstance(result, Failure)
            merged[row] = result if is_bad else attempt(merge, scene, merged[row], result)
    return merged
