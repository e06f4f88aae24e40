"""The collator that gives a Transformers model one padded row for each document."""

import numpy as np

from raydl.batching import image_inputs
from raydl.batching.filler_labels import IGNORED
from raydl.collate.base import SampleCollator
from raydl.collate.flattened import Flattened
from raydl.core import arguments
from raydl.core.columns import Columns
from raydl.core.tree import Tree


class PaddedInputs(SampleCollator):
    """Pads documents on the right, into the arguments that a tokenizer or a processor would give.

    The batch holds `input_ids`, `attention_mask` and `labels`, any token types, and the images of
    `T.ProcessImages`, and no other fields. It reads samples as `Flattened` does: fillers are left
    out, and each document of a packed row gets a row of its own.

    Args:
        pad_token_id: What to pad `input_ids` with. The model never attends to it.
        multiple: The padded length is rounded up to a multiple of this.

    Example:
        batch = collate.PaddedInputs()([{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}])
        assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    """

    def __init__(self, pad_token_id: int = 0, multiple: int = 1) -> None:
        self.pad_token_id = arguments.integer("pad_token_id", pad_token_id)
        self.multiple = arguments.integer("multiple", multiple, 1)

    def _join(self, samples: Columns, valid: np.ndarray) -> dict[str, Tree]:
        flat, bounds = Flattened()._flatten(samples, valid)  # noqa: SLF001
        lengths = np.diff(bounds)
        width = -(-int(lengths.max()) // self.multiple) * self.multiple
        is_real = np.arange(width) < lengths[:, None]
        fills = {
            "input_ids": self.pad_token_id,
            "labels": IGNORED,
            "token_type_ids": 0,
            image_inputs.TOKEN_TYPES: 0,
        }
        batch = {"attention_mask": is_real.astype(np.int64)}
        for name in filter(flat.__contains__, fills):
            batch[name] = np.full(is_real.shape, fills[name], np.int64)
            batch[name][is_real] = flat[name][0]
        return batch | {name: flat[name] for name in image_inputs.FIELDS if name in flat}
