"""Turns the arrays that other libraries have decoded into float32 samples. It needs no PyAV."""

import numpy as np

from raydl.errors import BadMedia

MOST_CHANNELS = 64


def is_decoded(value: object) -> bool:
    """Returns whether it is a sound as Hugging Face holds one: an array beside its rate."""
    return isinstance(value, dict) and value.keys() >= {"array", "sampling_rate"}


def from_array(array: object) -> np.ndarray:
    """Converts samples that another library has decoded, with the channels on either axis."""
    values = _channels_first(np.asarray(array))
    if values.dtype.kind not in "iuf":
        raise BadMedia(f"its array holds {values.dtype}, not the samples of a sound")
    if values.dtype.kind in "iu" and values.itemsize > 2 and values.any():
        # Python's lists and Arrow's columns widen integers without scaling them.
        fits_16_bits = values.min() >= -(2**15) and values.max() < 2**16
        if values.itemsize > 4 or fits_16_bits:
            raise BadMedia(
                f"its array holds {values.dtype} values from {values.min()} to {values.max()}, "
                "whose full scale is unknown. Give int16 samples, or floats from -1 to 1"
            )
    return as_floats(values)


def _channels_first(values: np.ndarray) -> np.ndarray:
    """soundfile and SciPy put the channels last; Hugging Face, librosa and torch put them first."""
    if values.ndim == 1:
        return values[None]
    if values.ndim == 2:
        if not values.size:
            return values.reshape(max(*values.shape, 1), 0)
        channels, length = sorted(values.shape)
        if channels == 1 or channels <= MOST_CHANNELS < length:
            return values if len(values) == channels else values.T
    raise BadMedia(
        f"its array has shape {values.shape}. A sound has one axis, or else one of at most "
        f"{MOST_CHANNELS} channels and a longer one of samples"
    )


def as_floats(values: np.ndarray) -> np.ndarray:
    """Integers are scaled so that their range is -1 to 1."""
    floats = values.astype(np.float32, order="C")
    if values.dtype.kind in "iu":
        floats *= 0.5 ** (8 * values.itemsize - 1)
    if values.dtype.kind == "u":
        floats -= 1
    return floats
