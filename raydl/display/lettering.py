"""Text in any script. Pillow's own font has only ASCII, so the machine's fonts are tried first."""

import contextlib
from functools import cache
from typing import Any

from PIL import ImageFont

_FILES = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc")
_SIZE = 12
_NO_LETTER = "\U0010ffff"


def lettered(text: str) -> dict[str, Any]:
    """Arguments for `ImageDraw.text`. Letters that no font has become escapes, not empty boxes."""
    for font in [] if text.isascii() else _fonts():
        blank = bytes(font.getmask(_NO_LETTER))
        if all(letter.isspace() or bytes(font.getmask(letter)) != blank for letter in text):
            return {"text": text, "font": font}
    escaped = text.encode("ascii", "backslashreplace").decode()
    return {"text": escaped, "font": ImageFont.load_default(_SIZE + 1)}


@cache
def _fonts() -> list[Any]:
    fonts = []
    for file in _FILES:
        with contextlib.suppress(OSError):
            fonts.append(ImageFont.truetype(file, _SIZE))
    return fonts
