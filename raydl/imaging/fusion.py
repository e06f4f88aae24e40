"""Folds an image's operations into as few passes over its pixels as give the same result."""

from dataclasses import dataclass

from raydl.imaging import ops
from raydl.imaging.ops import Size


@dataclass(slots=True)
class Frame(ops.Op):
    """Stands for any crops, flips and quarter turns around one resize, run in its fields' order.

    With the window first, a decoder can skip the rest of the image. With the flips last, they are
    only strides of the copy into the batch.
    """

    window: ops.Crop
    resize: ops.Resize | None = None
    trim: ops.Crop | None = None
    horizontal: bool = False
    vertical: bool = False
    transposed: bool = False

    @classmethod
    def whole(cls, size: Size) -> "Frame":
        return cls(ops.Crop(0, 0, *size))

    @property
    def size(self) -> Size:
        """The size of the result, before any transposing."""
        area = self.trim or self.window
        return area.height, area.width

    def absorb(self, op: ops.Op) -> bool:
        """Makes `op` a part of this frame if it can be one, and returns whether it could."""
        if isinstance(op, ops.Crop):
            self._crop(op)
        elif isinstance(op, ops.Flip):
            self._flip(op)
        elif isinstance(op, ops.Transpose):
            self.transposed = not self.transposed
        elif isinstance(op, ops.Resize) and self.resize is None and self._commutes_with(op):
            size = (op.width, op.height) if self.transposed else (op.height, op.width)
            self.resize = ops.Resize(*size, op.filter, op.antialias)
            self.trim = ops.Crop(0, 0, *size)
        else:
            return False
        return True

    def needed(self) -> ops.Crop:
        """Returns the part of the window that the pixels within the trim depend on."""
        window = self.window
        resize = self.resize
        trim = self.trim
        if not (resize and trim) or (trim.height, trim.width) == (resize.height, resize.width):
            return window
        radius = max(ops.FILTER_RADII.get(resize.filter, 0), 2)
        top, height = _source_span(trim.top, trim.height, window.height, resize.height, radius)
        left, width = _source_span(trim.left, trim.width, window.width, resize.width, radius)
        return ops.Crop(window.top + top, window.left + left, height, width)

    def _commutes_with(self, op: ops.Resize) -> bool:
        # Picking the nearest pixel rounds one way, so it does not look the same in a mirror.
        return not (op.filter.startswith("nearest") and (self.horizontal or self.vertical))

    def _flip(self, op: ops.Flip) -> None:
        if self.transposed:
            op = ops.Flip(horizontal=op.vertical, vertical=op.horizontal)
        self.horizontal ^= op.horizontal
        self.vertical ^= op.vertical

    def _crop(self, op: ops.Crop) -> None:
        if self.transposed:
            op = ops.Crop(top=op.left, left=op.top, height=op.width, width=op.height)
        area = self.trim or self.window
        # After a flip, the crop counts from the other edge.
        area.top += area.height - op.top - op.height if self.vertical else op.top
        area.left += area.width - op.left - op.width if self.horizontal else op.left
        area.height = op.height
        area.width = op.width


def fuse(size: Size, recorded: tuple[ops.Op, ...]) -> tuple[Frame, list[ops.Op]]:
    """Returns the frame to decode, and the passes that follow it."""
    first = Frame.whole(size)
    passes: list[ops.Op] = [first]
    for op in recorded:
        last = passes[-1]
        if isinstance(last, ops.Levels) and isinstance(op, ops.Levels):
            passes[-1] = last.then(op)
        elif isinstance(last, ops.Pad) and _overtakes(op, passes, size):
            pass
        elif not (isinstance(last, Frame) and last.absorb(op)):
            frame = Frame.whole(size)
            passes.append(frame if frame.absorb(op) else op)
        if isinstance(op, ops.Geometric):
            size = op.output_size(size)
    return first, passes[1:]


def _overtakes(op: ops.Op, passes: list[ops.Op], padded: Size) -> bool:
    """Moves a crop or a flip ahead of the padding that ends `passes`, into the frame before it."""
    frame, pad = passes[-2:]
    if not (isinstance(frame, Frame) and isinstance(pad, ops.Pad) and pad.mode == "constant"):
        return False
    if isinstance(op, ops.Flip):
        left, right = (pad.right, pad.left) if op.horizontal else (pad.left, pad.right)
        top, bottom = (pad.bottom, pad.top) if op.vertical else (pad.top, pad.bottom)
        passes[-1] = ops.Pad(left, top, right, bottom, pad.mode, pad.fill)
        return frame.absorb(op)
    if not isinstance(op, ops.Crop):
        return False
    # These are the edges of what the crop keeps of the image itself, without the padding.
    crop = op
    top = max(crop.top, pad.top)
    left = max(crop.left, pad.left)
    bottom = min(crop.top + crop.height, padded[0] - pad.bottom)
    right = min(crop.left + crop.width, padded[1] - pad.right)
    if bottom <= top or right <= left:
        return False
    frame.absorb(ops.Crop(top - pad.top, left - pad.left, bottom - top, right - left))
    passes[-1] = ops.Pad(
        left=left - crop.left,
        top=top - crop.top,
        right=crop.left + crop.width - right,
        bottom=crop.top + crop.height - bottom,
        mode=pad.mode,
        fill=pad.fill,
    )
    return True


def _source_span(start: int, length: int, before: int, after: int, radius: int) -> tuple[int, int]:
    """Returns the start and length of the input that a span of a resize's output depends on."""
    scale = before / after
    reach = radius * max(scale, 1) + 2
    first = max(int(start * scale - reach), 0)
    return first, min(int((start + length) * scale + reach), before) - first
