"""Takes from a user's tokenizer all that readers need, so that they need no file or network."""

import importlib.util
import os
from typing import Any, NamedTuple

from raydl.errors import ArgumentError, ArgumentTypeError, MissingExtraError, describe
from raydl.text.encoder import Encoder, FastEncoder, PythonEncoder


class Loaded(NamedTuple):
    """A tokenizer in parts.

    Attributes:
        templates: Its chat templates by name. A single one is "default".
        special_tokens: The variables that templates get, such as `eos_token`. `None` for a bare
            `tokenizers.Tokenizer`, which does not know its tokens' roles.
        original: The user's object, or the one that their name led to. Readers never get it.
        processor: The Transformers processor that it is a part of, if the user gave that.
    """

    encoder: Encoder
    templates: dict[str, str]
    special_tokens: dict[str, Any] | None
    original: Any
    processor: Any = None


def is_processor(value: object) -> bool:
    return hasattr(value, "image_processor") and hasattr(value, "tokenizer")


def load(tokenizer: Any) -> Loaded:
    """Takes a Transformers or `tokenizers` tokenizer, the name or path of one, or a processor."""
    if is_processor(tokenizer):
        loaded = load(tokenizer.tokenizer)
        templates = _templates_of(tokenizer) or loaded.templates
        return loaded._replace(templates=templates, processor=tokenizer)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _open(os.path.expanduser(tokenizer))
    if hasattr(tokenizer, "special_tokens_map"):
        return _of_transformers(tokenizer)
    if hasattr(tokenizer, "to_str") and hasattr(tokenizer, "encode_batch"):
        splits = getattr(tokenizer, "encode_special_tokens", False)
        return Loaded(FastEncoder(tokenizer, splits), {}, None, tokenizer)
    raise ArgumentTypeError(
        "tokenizer must be one of Transformers or of tokenizers, or the name or path of one, not "
        f"a {type(tokenizer).__name__}. Call any other in a sources.batched function."
    )


def _of_transformers(tokenizer: Any) -> Loaded:
    encoder: Encoder
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        encoder = FastEncoder(backend, tokenizer.split_special_tokens)
    else:
        encoder = PythonEncoder(tokenizer)
    return Loaded(encoder, _templates_of(tokenizer), dict(tokenizer.special_tokens_map), tokenizer)


def _templates_of(owner: Any) -> dict[str, str]:
    templates = getattr(owner, "chat_template", None) or {}
    return {"default": templates} if isinstance(templates, str) else dict(templates)


def _open(name: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise MissingExtraError(
            "Loading a tokenizer needs the extra raydl[text]. Run: pip install transformers"
        ) from None

    try:
        if name.endswith(".json"):
            return Tokenizer.from_file(name)
        if importlib.util.find_spec("transformers"):
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if os.path.isdir(name):
            return Tokenizer.from_file(os.path.join(name, "tokenizer.json"))
        return Tokenizer.from_pretrained(name)
    except Exception as error:  # `tokenizers` has no class of its own.
        raise ArgumentError(f"Cannot load the tokenizer {name!r}: {describe(error)}") from error
