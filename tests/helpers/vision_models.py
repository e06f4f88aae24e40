"""Tiny vision-language processors and models, with random weights."""

import pytest
import tokenizers
import torch
import transformers

from tests.helpers.chats import write_lines
from tests.helpers.support import photo

IS_SUPPORTED = not transformers.__version__.startswith("4.")

SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|vision_start|>"]
SPECIAL += ["<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'image' or 'image' in part %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% elif part.type == 'video' %}<|video_pad|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like LLaVA's own, it has no BOS, puts the images first, and loses content that is a plain string.
VICUNA = (
    "{% for m in messages %}{{ m.role | upper }}:{{ ' ' }}"
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}"
    "{% endfor %}{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text + ' ' }}{% endfor %}{% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def _tokenizer(special, adds_bos):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate(special + alphabet)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    named = {"bos_token": "<s>", "eos_token": "</s>"} if adds_bos else {"eos_token": "<|im_end|>"}
    if not IS_SUPPORTED:
        pytest.skip("processors need Transformers 5")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", **named)


def qwen_processor(kind="Qwen2VLProcessor", **settings):
    settings = {"patch_size": 4, "min_pixels": 8 * 8 * 4, "max_pixels": 8 * 8 * 24, **settings}
    return getattr(transformers, kind)(
        image_processor=transformers.Qwen2VLImageProcessor(**settings),
        tokenizer=_tokenizer(SPECIAL, adds_bos=False),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        chat_template=CHATML,
    )


def llava_processor(kind="CLIPImageProcessor", **settings):
    settings = {"size": {"shortest_edge": 24}, "crop_size": 24, **settings}
    return transformers.LlavaProcessor(
        image_processor=getattr(transformers, kind)(**settings),
        tokenizer=_tokenizer([*SPECIAL[:3], "<image>"], adds_bos=True),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=VICUNA,
    )


def model_for(processor):
    """Its weights are large, so that a wrong position or a look at another document shows."""
    torch.manual_seed(0)
    text = {**_LAYERS, "num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    text |= {"vocab_size": len(processor.tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    name = type(processor).__name__.removesuffix("Processor")
    if name == "Llava":
        vision = {**_LAYERS, "num_hidden_layers": 2, "image_size": 24, "patch_size": 8}
        vision["model_type"] = "clip_vision_model"
    else:
        text["head_dim"] = 16
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 10.0,
            "mrope_section": [2, 3, 3],
        }
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
        vision |= {
            "Qwen2VL": {"embed_dim": 32},
            "Qwen2_5_VL": {"out_hidden_size": 32, "intermediate_size": 32, "window_size": 16},
            "Qwen3VL": {"out_hidden_size": 32, "deepstack_visual_indexes": [0]},
        }[name]
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config=vision, image_token_id=processor.image_token_id
    )
    return getattr(transformers, f"{name}ForConditionalGeneration")(config)


def write_model_and_chats(folder):
    """Writes what the manual speaks of: "my-vision-model", "photo-chats" and "pictures"."""
    processor = qwen_processor()
    processor.save_pretrained(folder / "my-vision-model")
    model_for(processor).save_pretrained(folder / "my-vision-model")
    (folder / "pictures").mkdir()
    photo().save(folder / "pictures/0.jpg")
    rows = []
    for number in range(64):
        count = number % 3
        question = {"role": "user", "content": "<image>" * count + "What is this?"}
        answer = {"role": "assistant", "content": "A blur."}
        rows.append({"messages": [question, answer], "images": ["0.jpg"] * count})
    write_lines(folder / "photo-chats/0.jsonl", rows)
