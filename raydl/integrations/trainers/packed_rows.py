"""Makes a Transformers model that is called with a batch of `Pack` keep its documents apart.

Such a model ignores `segment_ids`. It finds documents by `position_ids`, but only without a cache,
and under FlashAttention only in a batch of one row. The arguments that it lacks are added to the
call and not to the batch, whose fields all have a row for each sample. A model that cannot keep
them apart is refused, since Transformers would say nothing.
"""

import inspect
import sys
from collections.abc import Container
from typing import Any

from raydl.core.schema import is_tensor
from raydl.errors import ArgumentError
from raydl.integrations.trainers.wrapping import Original, Wrapper, wrap

TESTED = "transformers>=4.57"
# With any of these, the caller has chosen what each token sees.
_CHOICES = ("attention_mask", "past_key_values")
# Layers that carry a state along the row, as a config's `layer_types` names them.
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding")


def install(module: str) -> None:
    wrap([Wrapper(sys.modules[module].PreTrainedModel, "__call__", _call)])


def _call(original: Original, model: Any, /, *given: object, **inputs: Any) -> Any:
    has_chosen = len(given) > 1 or any(inputs.get(name) is not None for name in _CHOICES)
    if has_chosen or not (_is_flattened(inputs) or _is_packed(inputs)):
        return original(model, *given, **inputs)
    parameters = inspect.signature(type(model).forward).parameters
    if "segment_ids" in parameters:  # It sees to them itself.
        return original(model, *given, **inputs)
    _refuse_a_model_that_joins_documents(model, parameters, inputs)
    if "use_cache" in parameters and inputs.get("cu_seq_lens_q") is None:
        inputs["use_cache"] = False
        if "flash" in str(model.config._attn_implementation):
            inputs |= _cumulative_lengths(inputs["position_ids"])
    return original(model, *given, **inputs)


def _is_packed(inputs: dict[str, Any]) -> bool:
    segments: Any = inputs.get("segment_ids")
    positions: Any = inputs.get("position_ids")
    return is_tensor(segments) and is_tensor(positions) and segments.shape == positions.shape


def _is_flattened(inputs: dict[str, Any]) -> bool:
    has_bounds = is_tensor(inputs.get("cu_seq_lens_q")) and is_tensor(inputs.get("position_ids"))
    return has_bounds and inputs.get("use_cache") is False


def _refuse_a_model_that_joins_documents(
    model: Any, parameters: Container[str], inputs: dict[str, Any]
) -> None:
    """Only Transformers' own models are judged. Any other may pass its arguments on to one."""
    if not type(model).forward.__module__.startswith("transformers.models."):
        return
    layers = getattr(model.config, "layer_types", None) or ()
    is_recurrent = getattr(model, "_is_stateful", False) or any(
        layer in _RECURRENT_LAYERS for layer in layers
    )
    if is_recurrent and inputs.get("seq_idx") is None:
        reason = (
            "Its recurrent layers carry their state on, unless you have kernels that take "
            "collate.Flattened(seq_idx=True)"
        )
    elif not is_recurrent and "position_ids" not in parameters:
        reason = "It takes no position_ids, by which Transformers tells them apart"
    else:
        return
    raise ArgumentError(
        f"{type(model).__name__} would let each document of a row see the ones before it. "
        f"{reason}. Give it a row for each document, with collate.Padded. If documents may run "
        'together, give it only "input_ids" and "labels", for example with T.Select.'
    )


def _cumulative_lengths(position_ids: Any) -> dict[str, Any]:
    """Returns FlashAttention's arguments, over the rows laid end to end."""
    import torch

    positions = position_ids.flatten()
    starts = (positions == 0).nonzero().flatten()
    bounds = torch.cat([starts, starts.new_tensor([len(positions)])]).int()
    longest = int(bounds.diff().max())
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }
