from collections.abc import Mapping, Sequence
from typing import Any

from raydl.core import arguments, schema
from raydl.core.tree import Tree
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.text.encoder import as_column, digest_of
from raydl.text.loading import load
from raydl.transforms.internal.image_files import Root
from raydl.transforms.internal.tokenizing import TOKENS, TokenizingTransform


class Tokenize(TokenizingTransform):
    """Replaces a field of text with its tokens, as int64 `input_ids`. Other fields stay.

    It never truncates or pads, whatever the tokenizer has saved. It works on its own copy, which
    is made now. In a stream's `preprocess`, a state is refused if the tokenizer has changed.

    Args:
        tokenizer: One of Transformers or of `tokenizers`, a name on the Hugging Face Hub, a
            model's folder or a `tokenizer.json`. Or a processor, as for `Chat`.
        field: It holds a string, or UTF-8 bytes.
        add_special_tokens: Whether to add what the tokenizer puts around a text, such as BOS. A
            text that has those tokens does not get them twice. Few tokenizers add EOS, so give
            that to `Pack`.
        images: As for `Chat`. With a processor there are also `labels`, -100 at the images.
        image_root: As for `Chat`.

    Example:
        tokenize = T.Tokenize("my-model", field="prompt")
        sources.Stream("pairs/*.jsonl", shuffle_buffer=10_000, preprocess=[tokenize])
    """

    def __init__(
        self,
        tokenizer: object,
        field: str = "text",
        *,
        add_special_tokens: bool = True,
        images: str = "images",
        image_root: Root = None,
    ) -> None:
        if not isinstance(field, str):
            raise ArgumentTypeError(f"field must be the name of one field, not {field!r}.")
        self.field = field
        self.add_special_tokens = arguments.flag("add_special_tokens", add_special_tokens)
        loaded = load(tokenizer)
        self._encoder = loaded.encoder
        self._used_up = frozenset([field])
        self._take_images(loaded, [field], images, image_root)

    @property
    def fingerprint(self) -> str:
        settings = [self._encoder.fingerprint, self.field, self.add_special_tokens]
        return f"Tokenize#{digest_of(settings + self._image_settings)}"

    def _new_kinds(self, fields: Mapping[str, Any]) -> dict[str, Tree]:
        self._require_field(fields)
        kind = fields[self.field]
        if kind not in (schema.TEXT, schema.BYTES, schema.UNKNOWN):
            held = "records" if isinstance(kind, dict | list) else kind
            raise ArgumentError(
                f"field {self.field!r} holds {held}, not text. Chat reads messages."
            )
        return {"input_ids": TOKENS}

    def _new_columns(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tree]:
        encoder = self._encoder
        documents = encoder.encode(list(map(self._text_of, rows)))
        if self.add_special_tokens and (encoder.before or encoder.after):
            for ids in documents:
                encoder.enclose(ids)
        return {"input_ids": as_column(documents)}

    def _text_of(self, row: Mapping[str, Any]) -> str:
        self._require_field(row)
        text = row[self.field]
        if isinstance(text, str):
            return text
        if not isinstance(text, bytes | bytearray | memoryview):
            raise DataError(f"its field {self.field!r} holds {text!r:.60}, not text")
        try:
            return str(text, "utf-8")
        except UnicodeDecodeError as error:
            raise DataError(f"its field {self.field!r} is not UTF-8: {error}") from None

    def _require_field(self, fields: Mapping[str, Any]) -> None:
        if self.field not in fields:
            raise ArgumentError(
                f"there is no field {self.field!r}, only {arguments.listed(fields)}. Name the text "
                "with field=."
            )
