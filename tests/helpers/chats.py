"""Tiny tokenizers, and chat templates in the three common styles with `{% generation %}` marks."""

import json
import re
from functools import cache

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from raydl import sources

BOS, EOS = "<s>", "</s>"
SPECIAL = [EOS, BOS, "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "[INST]"]
SPECIAL += ["[/INST]", "[CALLS]", "[RESULT]", "[/RESULT]"]
WORDS = ["the", "user", "asks", "an", "assistant", "what", "is", "two", "times", "three", "and"]
WORDS += ["it", "says", "six", "café", "你好", "🙂"]

# It adds a system prompt, drops the reasoning of earlier rounds, and takes only strings.
CHATML = """
{%- set last = namespace(question=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }}{% endif %}
{%- if tools %}{{ '<|im_start|>tools\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
        {%- if message.reasoning_content and loop.index0 > last.question %}
            {{- '<think>' + message.reasoning_content + '</think>' }}
        {%- endif %}
        {{- message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- '<call>' + call.function.name + call.function.arguments | tojson + '</call>' }}
        {%- endfor %}
        {{- '<|im_end|>' }}
        {%- endgeneration %}
    {%- else %}
        {{- message.content + '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# It writes BOS, trims, and takes strings and parts.
LLAMA = """
{%- macro text_of(content) %}
    {%- if content is string %}{{ content | trim }}
    {%- else %}{% for part in content %}{{ part.text | trim }}{% endfor %}{% endif %}
{%- endmacro %}
{{- bos_token }}
{%- if tools %}{{ '<|head|>tools<|/head|>\n\n' + tools | tojson(indent=2) + '<|eot|>' }}{% endif %}
{%- for message in messages %}
    {{- '<|head|>' + message['role'] + '<|/head|>\n\n' }}
    {%- if message['role'] != 'assistant' %}
        {{- text_of(message['content']) + '<|eot|>' }}
    {%- elif 'tool_calls' in message %}
        {%- generation %}{{ message.tool_calls[0].function | tojson }}<|eot|>{% endgeneration %}
    {%- else %}
        {%- generation %}{{ text_of(message['content']) }}<|eot|>{% endgeneration %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\n\n' }}{% endif %}"""

# An answer has no header. The system prompt and the tools move into the last question.
MISTRAL = """
{%- set turns = messages | rejectattr('role', 'equalto', 'system') | list %}
{%- set last_question = (turns | selectattr('role', 'equalto', 'user') | list)[-1] %}
{{- bos_token }}
{%- for turn in turns %}
    {%- if turn.role == 'user' %}
        {{- '[INST] ' }}
        {%- if turn is sameas last_question %}
            {%- if tools %}{{ tools | tojson }}{% endif %}
            {%- if messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
        {%- endif %}
        {{- turn.content + '[/INST]' }}
    {%- elif turn.role == 'tool' %}
        {{- '[RESULT]' + turn.content + '[/RESULT]' }}
    {%- elif turn.tool_calls %}
        {%- generation %}[CALLS]{{ turn.tool_calls | tojson + eos_token }}{% endgeneration %}
    {%- else %}
        {%- generation %}{{ ' ' + turn.content | trim + eos_token }}{% endgeneration %}
    {%- endif %}
{%- endfor %}"""


def without_marks(template):
    bare = re.sub(r"(\{%-?) generation", r"\1 if true", template)
    return re.sub(r"(\{%-?) endgeneration", r"\1 endif", bare)


def tokenizer(kind="bytes"):
    """Returns a new byte-level tokenizer, or one like SentencePiece's. Both add BOS."""
    return tokenizers.Tokenizer.from_str(_trained(kind))


@cache
def _trained(kind):
    if kind.endswith("bytes"):
        made = tokenizers.Tokenizer(models.BPE())
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = decoders.ByteLevel()
    else:  # Its tokens may span words, and so the start of an answer.
        made = tokenizers.Tokenizer(models.BPE(unk_token=EOS))
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        made.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    texts = [" ".join(WORDS), *(f"assistant\n{word} \n\n\n" for word in WORDS)]
    made.train_from_iterator(texts, trainer)
    made.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    if kind == "lossy bytes":  # Its tokens do not always add up to the text.
        made.normalizer = normalizers.NFC()
        made.add_special_tokens([tokenizers.AddedToken("[/INST]", lstrip=True)])
    return made.to_str()


def for_transformers(template=None, kind="bytes"):
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer(kind), bos_token=BOS, eos_token=EOS, chat_template=template
    )


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_model_and_chats(folder):
    """Writes what the manual speaks of: "my-model", "chats" and "pairs"."""
    for_transformers(without_marks(CHATML)).save_pretrained(folder / "my-model")
    questions = [" ".join(WORDS[: n % 9 + 1]) for n in range(256)]
    chats = [{"messages": [user(each), assistant("it says six")]} for each in questions]
    pairs = [{"prompt": each, "chosen": "six", "rejected": "two and three"} for each in questions]
    write_lines(folder / "chats/0.jsonl", chats)
    write_lines(folder / "pairs/0.jsonl", pairs)


def stream(path, transform):
    """Returns the file's rows in their order."""
    return sources.Stream(path, shuffle_buffer=0, preprocess=[transform], lanes=1)
