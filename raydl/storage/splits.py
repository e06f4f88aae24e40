"""Tells from names which split a file belongs to, so that a test set is never trained on.

A name has a split if one of its words is a split's name: `c4-train.0`, `val2017` and `trainA`
have one, and `pretrain` and `contest` have none. One such word proves little, as
`train_tickets.csv` shows, so `splits_among` compares the names.
"""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raydl.core import arguments
from raydl.errors import ArgumentError

SplitArgument = str | Sequence[str] | None

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "minival"),
    "test": ("test", "testing"),
    "dev": ("dev",),
    "eval": ("eval", "evaluation"),
    "holdout": ("holdout", "heldout"),
    "trainval": ("trainval",),
    "devtest": ("devtest",),
}
_SPLIT_OF_WORD = {
    spelling + ending: split
    for split, spellings in _SPELLINGS.items()
    for spelling in spellings
    for ending in ("", "set", "data")
}
_HELD_OUT = {"validation", "test", "dev", "eval", "holdout", "devtest"}
# These words say nothing about what a file holds.
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "chunk", "of", "images", "videos"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\dA-Za-z_]+")
_HASH = re.compile(r"(?<![^\W_])(?=[a-f]*\d)[0-9a-f]{8,}(?![^\W_])")
_EXTENSIONS = re.compile(r"(?i)(\.(?!train|val|test|dev|eval|h[oe]ldout)[a-z]\w*)+(-\d+-of-\d+)?$")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_MAY_HAVE_SPLIT = re.compile(r"train|val|test|dev|ldout")


class _Name(NamedTuple):
    """The name of one file or folder, taken apart."""

    split: str | None
    subject: tuple[str, ...]  # The other words, without numbers, fillers and extensions.


@dataclass(frozen=True)
class SplitChoice:
    """The `split=` argument of a source."""

    names: tuple[str, ...] = ()
    is_all: bool = False

    @classmethod
    def of(cls, split: SplitArgument) -> "SplitChoice":
        if split is None:
            return cls()
        names = arguments.names("split", split)
        if not names or not all(map(_words, names)):
            raise ArgumentError(f'split must be a name, a list of names or "all", not {split!r}.')
        if names == ("all",):
            return cls(is_all=True)
        return cls(names)

    @property
    def is_unset(self) -> bool:
        return not (self.names or self.is_all)

    def takes(self, path: str) -> bool:
        return not self.names or any(is_in_split(path, name) for name in self.names)

    def require_each(self, place: str, paths: Collection[str]) -> None:
        """Raises an error if one of the chosen splits has none of `paths`."""
        for name in self.names:
            if not any(is_in_split(path, name) for path in paths):
                found = sorted(set(filter(None, map(split_of, paths))))
                advice = "Its names tell no split, so leave split= out."
                if found:
                    advice = f"Its splits are {arguments.listed(found)}. A glob chooses any files."
                raise ArgumentError(f"{place} has no split {name!r}. {advice}")

    def refuse_lost_training_data(self, place: str, undivided: Collection[str]) -> None:
        """Raises an error if the training split would lack paths that may be meant for it."""
        lost = [path for path in undivided if not self.takes(path)]
        if lost and self.takes("train"):
            raise ArgumentError(
                f"{place} also has folders that are not divided into splits, so it is unclear "
                f"whether these files are for training: {arguments.listed(lost, 3)}. Give a list "
                "of globs for the files that you want, in place of split=."
            )


def split_of(path: str) -> str | None:
    """Returns the split that a relative path names.

    The outermost part decides, but a part that is nothing but a split's name comes first:
    `test/train/1.jpg` is in "test", and `unit_test/train.jsonl` is in "train".
    """
    return _split_of(path.translate(_DIGITS_TO_ZERO))  # So the shards of one split are parsed once.


@functools.lru_cache(maxsize=4096)
def _split_of(path: str) -> str | None:
    if not _MAY_HAVE_SPLIT.search(path.lower()):
        return None
    names = [name for name in map(_parse, path.split("/")) if name.split]
    bare = [name for name in names if not name.subject]
    return next((name.split for name in bare or names), None)


def is_in_split(path: str, split: str) -> bool:
    """Any name that is not a usual one, as `train2017` or `unlabeled`, matches those words."""
    if usual := _SPLIT_OF_WORD.get(split.lower()):
        return split_of(path) == usual
    wanted = " ".join(_words(split))
    return any(f" {wanted} " in f" {' '.join(_words(part))} " for part in path.split("/"))


def are_one_split(first: str, second: str) -> bool:
    """Whether two names are spellings of one usual split, as "val" and "validation" are."""
    usual = _SPLIT_OF_WORD.get(first.lower())
    return usual is not None and usual == _SPLIT_OF_WORD.get(second.lower())


def splits_among(paths: Collection[str]) -> list[str]:
    """Returns the splits that these relative paths are divided into, or none."""
    split_by_path = {path: split_of(path) for path in paths}
    marked = {path: split for path, split in split_by_path.items() if split}
    splits = sorted(set(marked.values()))
    if len(splits) < 2:
        return []
    if len(marked) == len(split_by_path):
        return splits
    if not {"train", "validation"} & set(splits):  # As with the logs of dev, test and prod.
        return []

    # Other files lie beside them, so the words may have their everyday meaning.
    splits_by_subject = _splits_by_subject(marked)
    if any(len(own) > 1 for own in splits_by_subject.values()):
        return splits
    other_subjects = {_subject(path) for path in split_by_path if path not in marked}
    is_likely = "train" in splits or () in splits_by_subject
    if is_likely and len(splits_by_subject) > len(other_subjects):
        return splits
    return []


def belong_together(names: Collection[str]) -> bool:
    """Whether one name is a bare split, or two differ only in theirs, as `x_train`, `x_val` do."""
    splits_by_subject = _splits_by_subject(names)
    return () in splits_by_subject or any(len(own) > 1 for own in splits_by_subject.values())


def with_training_named(paths: Sequence[str]) -> list[str]:
    """Puts `train/` before the paths that only held-out ones show to be the training split.

    So it does for `00.jsonl` beside `val.jsonl`, and for `wiki.txt` beside `wiki_test.txt`.
    """
    marked = {path: split for path in paths if (split := split_of(path))}
    if not marked or not set(marked.values()) <= _HELD_OUT:
        return list(paths)
    subjects = set(map(_subject, marked))
    if not all(path in marked or _subject(path) in subjects for path in paths):
        return list(paths)
    return [path if path in marked else f"train/{path}" for path in paths]


def apart_from_training(paths: Sequence[str]) -> list[str]:
    """Returns the paths of no split in folders that have nothing to do with the training split.

    `books/0.jsonl` is such a path beside `c4/train.jsonl`, and may well be meant for training.
    `extra/0.jsonl` beside `train.jsonl` is not: it is one more part of the same dataset.
    """
    homes = {_folder_of_split(path) for path in paths if split_of(path) == "train"}
    if not homes:
        return []
    unmarked = [path for path in paths if not split_of(path)]
    apart = {
        folder
        for folder in set(map(_folder_of, unmarked))
        if not any(folder.startswith(home) or home.startswith(folder) for home in homes)
    }
    return [path for path in unmarked if _folder_of(path) in apart]


def below_shared_folders(paths: Sequence[str]) -> list[str]:
    shared = posixpath.commonpath(list(set(map(posixpath.dirname, paths))))
    return [path[len(shared) :].lstrip("/") for path in paths]


def telling_parts(paths: Sequence[str]) -> list[str]:
    """Removes the folders that all paths share, unless it is they that name the split.

    So `test/` does not hide `train.bin` and `val.bin` below it, and `train/0.bin` keeps its split.
    """
    below = with_training_named(below_shared_folders(paths))
    if all(map(split_of, below)) or splits_among(below):
        return below
    return list(paths)


def merged_splits_error(place: str, splits: Sequence[str]) -> ArgumentError:
    choose = "Choose with split= or a glob"
    if "train" in splits:
        choose = 'Choose one, as in split="train"'
    return ArgumentError(
        f"{place} holds the splits {arguments.listed(splits)}. {choose}, or pass "
        'split="all" to read them as one dataset.'
    )


def are_bare(names: Collection[str]) -> bool:
    """Whether each name is nothing but a split's, as `train2017` is and `bullet_train` is not."""
    return all(name.split and not name.subject for name in map(_parse, names))


def sibling_name(folder: str, names: Collection[str], split: str) -> str | None:
    """Returns the one of `names` that is to `split` what `folder` is to its own split."""
    wanted = _Name(split, _parse(folder).subject)
    return next((name for name in sorted(names) if _parse(name) == wanted), None)


def _folder_of(path: str) -> str:
    """Returns the path up to and including its last slash."""
    return path[: path.rfind("/") + 1]


def _folder_of_split(path: str) -> str:
    """Returns the folder that holds the outermost part with the path's split in its name."""
    split = split_of(path)
    parts = path.split("/")
    depth = next(number for number, part in enumerate(parts) if split_of(part) == split)
    return "".join(f"{part}/" for part in parts[:depth])


def _splits_by_subject(paths: Collection[str]) -> dict[tuple[str, ...], set[str | None]]:
    found = defaultdict(set)
    for path in paths:
        found[_subject(path)].add(split_of(path))
    return dict(found)


def _subject(path: str) -> tuple[str, ...]:
    """Returns the words up to the part that names the split, or those of the first part."""
    names = [_parse(part) for part in path.split("/")]
    last = next((number for number, name in enumerate(names) if name.split), 0)
    return tuple(word for name in names[: last + 1] for word in name.subject)


@functools.lru_cache(maxsize=4096)
def _parse(part: str) -> _Name:
    value = part.rpartition("=")[2]  # Of a Hive partition: `is_test=0` is no test set.
    stem = _HASH.sub("", _EXTENSIONS.sub("", value))
    words = [word for word in _words(stem) if not word.isdigit() and word not in _FILLERS]
    marks = [word for word in words if word in _SPLIT_OF_WORD]
    if len(marks) > 1 and marks[0] == "eval" and words[0] != "eval":
        marks.remove("eval")  # It ends the name of a benchmark, as in `SemEval-train`.
    splits = dict.fromkeys(_SPLIT_OF_WORD[word] for word in marks)
    subject = tuple(word for word in words if word not in marks)
    return _Name("_".join(splits) or None, subject)


def _words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]
