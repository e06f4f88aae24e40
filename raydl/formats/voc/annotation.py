"""Parses the XML file of one image."""

import math
from typing import NamedTuple
from xml.etree import ElementTree

from raydl.errors import DataError
from raydl.storage.listing import File

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class Object(NamedTuple):
    name: str
    corners: list[float]  # xmin, ymin, xmax and ymax, as they are stored.
    is_difficult: bool


class Annotation(NamedTuple):
    image_name: str
    size: tuple[int, int]  # Height and width, or zeros if they are not stated.
    objects: list[Object]


def parse(content: bytes, file: File) -> Annotation:
    root = _root(content, file)
    try:
        # The parts of a person have boxes too, but lie deeper.
        objects = [_object(element) for element in root.findall("object")]
        return Annotation(_text(root, "filename"), _size(root), objects)
    except ValueError as error:
        raise DataError(f"Cannot use {file} as a VOC annotation: {error}.") from None


def class_names(content: bytes, file: File) -> set[str]:
    return {_text(element, "name") for element in _root(content, file).findall("object")} - {""}


def _root(content: bytes, file: File) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"{file} is cut off, damaged or not XML in UTF-8: {error}.") from None
    if root.tag != "annotation":
        raise DataError(f"{file} is no VOC annotation: it begins with <{root.tag}>.")
    return root


def _object(element: ElementTree.Element) -> Object:
    name = _text(element, "name")
    if not name:
        raise ValueError("an object has no <name>")
    corners = [_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    left, top, right, bottom = corners
    if left > right or top > bottom:
        raise ValueError(f"the box {corners} of a {name!r} ends before it begins")
    difficult = _text(element, "difficult").lower()
    if difficult not in _FLAGS:
        raise ValueError(f"<difficult> is {difficult!r:.60}, not 0 or 1")
    return Object(name, corners, _FLAGS[difficult])


def _size(root: ElementTree.Element) -> tuple[int, int]:
    tags = ("size/height", "size/width")
    height, width = (round(_number(root, tag)) if _text(root, tag) else 0 for tag in tags)
    return (height, width) if height > 0 and width > 0 else (0, 0)


def _number(element: ElementTree.Element, path: str) -> float:
    text = _text(element, path)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not abs(number) < 2**31:
        raise ValueError(f"<{path}> is {repr(text[:60]) if text else 'missing'}, not a number")
    return number


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()
