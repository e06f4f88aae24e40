"""The step that gives a vision-language model the pixels that its processor would have given."""

from typing import Any

import numpy as np

from raydl.batching.image_inputs import TOKEN_TYPES
from raydl.core import schema, tree
from raydl.core.columns import Row
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample, Tree
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.materializing import materialize
from raydl.text.loading import is_processor
from raydl.transforms.base import BuiltInTransform, Step, step_of
from raydl.transforms.decode import Decode
from raydl.transforms.internal import image_files, processors
from raydl.transforms.internal.context import TransformContext

_WHITE = 255


class ProcessImages(BuiltInTransform):
    """Turn a row's images into the model's `pixel_values`, as a Transformers processor would.

    It decodes and resizes with raydl's own kernels, and turns photos upright. For Qwen2-VL and its
    successors it also gives `image_grid_thw` and `mm_token_type_ids`. A row whose image tokens
    don't fit its images is a bad sample. With this step, the default `collate` is `Flattened()`.

    Args:
        processor: That of Qwen2-VL, Qwen2.5-VL, Qwen3-VL or LLaVA. It is tried on one image, and
            refused if raydl's result differs.
        field: It holds a list of images, or a list of those for each packed document, and is
            removed. Earlier steps may have decoded and augmented them.

    Example:
        import transformers

        processor = transformers.AutoProcessor.from_pretrained("my-vision-model")
        transform = [T.Chat(processor), T.ProcessImages(processor)]
    """

    _needs_the_cpu = True

    def __init__(self, processor: Any, field: str = "images") -> None:
        if not is_processor(processor):
            raise ArgumentTypeError(
                f"ProcessImages takes a Transformers processor, not {type(processor).__name__}."
            )
        if not isinstance(field, str):
            raise ArgumentTypeError(f"field must be the name of one field, not {field!r}.")
        self.recipe = processors.recipe_of(processor)
        self.field = field
        self._decode = Decode(field, background=_background_of(processor.image_processor))
        self._require_same_result(processor)

    def _step(self) -> Step:
        return super()._step()._replace(inner=(self._decode,))

    def _check(self, fields: Schema) -> Schema:
        self._require_fields(fields)
        assert isinstance(fields, dict)
        after = {name: fields[name] for name in fields if name not in (self.field, TOKEN_TYPES)}
        for name, empty in self.recipe.inputs([]).items():
            after[name] = schema.Array(empty.dtype, (None, *empty.shape[1:]))
        if isinstance(self.recipe, processors.PatchedImages):
            after[TOKEN_TYPES] = schema.Array("int64", (None,))
        return after

    def _require_fields(self, sample: Tree) -> None:
        if not isinstance(sample, dict) or "input_ids" not in sample:
            raise ArgumentError("there is no field 'input_ids'. Tokenize with T.Chat(processor).")
        if self.field not in sample:
            raise ArgumentError(
                f"there is no field {self.field!r}. Give T.Chat or T.Tokenize the processor and "
                f"not its tokenizer, and give Pack keep=[{self.field!r}]."
            )

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        samples = [context.attempt(self._with_one_list, sample) for sample in samples]
        rows = [row for row, sample in enumerate(samples) if not tree.holds([sample], LazyImage)]
        decoded = step_of(self._decode).run([samples[row] for row in rows], context.of(rows))
        for row, sample in zip(rows, decoded, strict=True):
            samples[row] = sample
        samples = [context.attempt(self._resized, sample) for sample in samples]
        samples = materialize(samples, context.render, Fields(self.field))
        return [context.attempt(self._with_inputs, sample) for sample in samples]

    def _with_one_list(self, sample: dict[str, Tree]) -> Sample:
        self._require_fields(sample)
        return {**sample, self.field: image_files.flattened(sample[self.field])}

    def _resized(self, sample: dict[str, Tree]) -> Sample:
        images = list(map(LazyImage.of, sample[self.field]))
        counts = [self.recipe.count_tokens(image.size) for image in images]
        _require_tokens(np.asarray(sample["input_ids"]) == self.recipe.token_id, counts)
        for place, image in enumerate(images):
            if image.kind != schema.Image(3) or image.origin_mode != "RGB":
                raise ArgumentError(f"it takes uint8 RGB images, but got {image.kind}.")
            for op in self.recipe.operations(image.size):
                images[place] = images[place].then(op)
        return {**sample, self.field: images}

    def _with_inputs(self, sample: dict[str, Tree]) -> Sample:
        after = {name: sample[name] for name in sample if name not in (self.field, TOKEN_TYPES)}
        after |= self.recipe.inputs([pixels.array for pixels in sample[self.field]])
        if isinstance(self.recipe, processors.PatchedImages):
            is_image = np.asarray(sample["input_ids"]) == self.recipe.token_id
            after[TOKEN_TYPES] = is_image.astype(np.int64)
        return after

    def _require_same_result(self, processor: Any) -> None:
        """A subclass, or another version of Transformers, may do more than its settings say."""
        from PIL import Image

        coarse = np.random.default_rng(0).integers(64, 192, (12, 20, 3), np.uint8)
        image = Image.fromarray(coarse).resize((157, 90), Image.Resampling.BICUBIC)
        expected = processor(text=[processor.image_token], images=[image], return_tensors="np")
        row = {"input_ids": expected.pop("input_ids")[0], self.field: [image]}
        try:
            found = self(row, np.random.default_rng(0))
        except DataError as error:
            raise _differs(processor, "image tokens") from error
        one_level = max(self.recipe.levels.gain)
        for name in expected.keys() - {"attention_mask", "token_type_ids", TOKEN_TYPES}:
            if name not in found or found[name].shape != expected[name].shape:
                raise _differs(processor, name)
            if np.abs(found[name] - expected[name]).mean() > one_level / 2:
                raise _differs(processor, name)


def _require_tokens(is_image: np.ndarray, counts: list[int]) -> None:
    """Each run of image tokens must end where an image does, and the last with the last image."""
    is_last_of_run = is_image & ~np.append(is_image[1:], False)
    run_ends = np.cumsum(is_image)[is_last_of_run]
    if is_image.sum() != sum(counts) or not np.isin(run_ends, np.cumsum(counts)).all():
        runs = np.diff(run_ends, prepend=0).tolist()
        raise DataError(
            f"its images need {counts} tokens, but its text has {runs} for them. Tokenize with the "
            "same processor, and neither cut the text within its images nor change their sizes"
        )


def _background_of(image_processor: Any) -> int | None:
    """Later versions of Transformers put white behind transparent pixels; earlier ones nothing."""
    from PIL import Image

    if not getattr(image_processor, "do_convert_rgb", False):
        return _WHITE
    images = [Image.new("RGBA", (8, 8), (0, 0, 0, alpha)) for alpha in (0, 255)]
    clear, opaque = (image_processor(each, return_tensors="np")["pixel_values"] for each in images)
    return None if np.array_equal(clear, opaque) else _WHITE


def _differs(processor: object, what: str) -> ArgumentError:
    return ArgumentError(
        f"This {type(processor).__name__} gives other {what} than raydl would. Call it yourself in "
        "a collate function."
    )
