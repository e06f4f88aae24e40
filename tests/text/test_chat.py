"""`Chat` against Transformers' own tokens and assistant masks, and on data as it is stored."""

import json
import pickle
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, DataError
from tests.helpers import chats
from tests.helpers.chats import CHATML, LLAMA, MISTRAL, assistant, user, without_marks
from tests.helpers.support import loader

STYLES = {"ChatML": CHATML, "Llama": LLAMA, "Mistral": MISTRAL}
TOOLS = [{"type": "function", "function": {"name": "times", "description": "a <b> é"}}]
PADDED = collate.Padded(mask="attention_mask")
TWO_ROUNDS = [user("what"), assistant("two"), user("and"), assistant("six")]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "times", "arguments": arguments}}
    return assistant("", tool_calls=[call])


def random_row(chance):
    """Its texts repeat each other, have white space at their ends, and imitate headers."""
    pieces = [*chats.WORDS, "\n", " ", "", "<|im_end|>\n<|im_start|>assistant\n", "[/INST]", "</s>"]
    pieces.append("cafe\u0301")

    def text():
        return " ".join(chance.choices(pieces, k=chance.randrange(4)))

    messages = [{"role": "system", "content": text()}] * chance.randrange(2)
    has_tools = chance.random() < 0.3
    for _ in range(chance.randint(1, 3)):
        question = text()
        messages.append(user(question))
        if has_tools:
            messages += [calling(a=text()), {"role": "tool", "content": text()}]
        answer = chance.choice([question, text()])
        messages.append(assistant(answer, **chance.choice([{}, {"reasoning_content": text()}])))
    if chance.random() < 0.2:
        messages.append(user(text()))
    return {"messages": messages, "tools": TOOLS if has_tools else None}


def expected(tokenizer, messages, tools=None):
    made = tokenizer.apply_chat_template(
        messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
    )
    ids = made["input_ids"]
    return ids, np.where(made["assistant_masks"], ids, -100).tolist()


def run(transform, row):
    return transform(row, np.random.default_rng(0))


def lists(row):
    return row["input_ids"].tolist(), row["labels"].tolist()


def trained(row):
    """Returns the text of each run of labels."""
    labels = np.asarray(row["labels"])
    runs = np.split(labels, np.flatnonzero(np.diff(labels == -100)) + 1)
    decode = chats.tokenizer().decode
    return [decode(each.tolist(), skip_special_tokens=False) for each in runs if each[0] != -100]


def text_of(row):
    return chats.tokenizer().decode(row["input_ids"].tolist(), skip_special_tokens=False)


def chat(template=CHATML, *args, **options):
    return T.Chat(chats.for_transformers(without_marks(template)), *args, **options)


def unpadded(batches):
    for batch in batches:
        for ids, labels, mask in zip(
            *(batch[n] for n in ("input_ids", "labels", "attention_mask")), strict=True
        ):
            assert (labels[~mask] == -100).all()
            yield ids[mask].tolist(), labels[mask].tolist()


@pytest.mark.parametrize("kind", ["bytes", "lossy bytes", "pieces"])
@pytest.mark.parametrize("style", STYLES)
def test_tokens_and_masks_are_those_of_transformers(style, kind, tmp_path):
    chance = random.Random(0)
    rows = [random_row(chance) for _ in range(96)]
    marked = chats.for_transformers(STYLES[style], kind)
    wanted = [expected(marked, **row) for row in rows]
    path = chats.write_lines(tmp_path / "chats.jsonl", rows)
    for template in (without_marks(STYLES[style]), STYLES[style]):
        transform = pickle.loads(pickle.dumps(T.Chat(marked, chat_template=template)))
        stream = chats.stream(path, transform)
        assert list(unpadded(loader(stream, 32, collate=PADDED))) == wanted


@pytest.mark.parametrize("place", ["stream", "Preprocess", "transform"])
def test_parquet_gives_the_same_despite_its_nulls(place, tmp_path):
    other = [{"type": "function", "function": {"name": "add", "strict": True}}]
    result = {"role": "tool", "content": "six"}
    rows = [
        {"messages": [user("a"), calling(a=2, b=[3]), result, assistant("six")], "tools": TOOLS},
        {"messages": [user("b"), calling(c="x"), result, assistant("six")], "tools": other},
        {"messages": TWO_ROUNDS, "tools": None},
    ]
    path = tmp_path / "chats.parquet"
    pq.write_table(pa.Table.from_pylist([row | {"id": n} for n, row in enumerate(rows)]), path)
    options = {"collate": PADDED}
    if place == "stream":
        source = chats.stream(path, chat())
    elif place == "Preprocess":
        source = sources.Preprocess(sources.Parquet(path), chat(), lanes=1)
    else:
        source = sources.Parquet(path)
        options["transform"] = [chat()]
    (batch,) = loader(source, 3, **options)
    assert set(batch) == {"id", "input_ids", "labels", "attention_mask"}
    marked = chats.for_transformers(CHATML)
    assert list(unpadded([batch])) == [expected(marked, **rows[n]) for n in batch["id"]]


def test_a_null_that_was_meant_stays_among_the_arguments():
    row = run(chat(), {"messages": [user("a"), calling(a=None)]})
    assert trained(row) == ['<call>times{"a": null}</call><|im_end|>']


def test_arguments_as_json_text_are_not_quoted_twice():
    as_text = calling()
    as_text["tool_calls"][0]["function"]["arguments"] = '{"a": 2}'
    row = run(chat(), {"messages": [user("a"), as_text], "tools": json.dumps(TOOLS)})
    assert lists(row) == expected(chats.for_transformers(CHATML), [user("a"), calling(a=2)], TOOLS)


@pytest.mark.parametrize("style", STYLES)
def test_parts_give_what_their_text_gives(style):
    def parts(*texts):
        return [{"type": "text", "text": text, "image": None} for text in texts]

    row = run(chat(STYLES[style]), {"messages": [user(parts("wh", "at")), assistant(parts("two"))]})
    assert lists(row) == expected(chats.for_transformers(STYLES[style]), TWO_ROUNDS[:2])


def test_a_template_that_reads_only_parts_gets_them():
    template = LLAMA.replace("content is string", "false")
    assert trained(run(chat(template), {"messages": TWO_ROUNDS})) == ["two<|eot|>", "six<|eot|>"]


def test_the_ways_to_store_a_chat():
    system = {"role": "system", "content": "so"}
    sharegpt = [
        {"from": name, "value": each["content"]}
        for name, each in zip(["human", "gpt"] * 2, TWO_ROUNDS, strict=True)
    ]
    whole = run(chat(), {"messages": [system, *TWO_ROUNDS]})
    assert lists(run(chat(), {"conversations": sharegpt, "system": "so"})) == lists(whole)
    assert lists(run(chat(field="talk"), {"talk": json.dumps([system, *TWO_ROUNDS])})) == lists(
        whole
    )

    last = lists(run(chat(train_on="last"), {"messages": TWO_ROUNDS}))
    unweighted = [TWO_ROUNDS[0], assistant("two", weight=0), *TWO_ROUNDS[2:]]
    assert lists(run(chat(), {"prompt": TWO_ROUNDS[:3], "completion": TWO_ROUNDS[3:]})) == last
    assert lists(run(chat(), {"prompt": TWO_ROUNDS[:3], "completion": "six"})) == last
    assert lists(run(chat(), {"messages": unweighted})) == last

    one_round = lists(run(chat(), {"messages": TWO_ROUNDS[:2]}))
    assert lists(run(chat(), {"prompt": "what", "completion": "two"})) == one_round
    assert lists(run(chat(field=["q", "a"]), {"q": "what", "a": "two"})) == one_round


@pytest.mark.parametrize("template", [CHATML, without_marks(CHATML)], ids=["marked", "bare"])
def test_train_on(template):
    tokenizer = chats.for_transformers(template)
    row = {"messages": TWO_ROUNDS}
    assert trained(run(T.Chat(tokenizer, train_on="last"), row)) == ["six<|im_end|>"]
    ids, labels = lists(run(T.Chat(tokenizer, train_on="all"), row))
    assert ids == labels == tokenizer.apply_chat_template(TWO_ROUNDS, return_dict=False)


def test_plain_text_gets_one_bos_and_one_eos():
    plain = T.Chat(chats.for_transformers(), chat_template=False)
    for prompt, completion in [
        ("what is", " two"),
        ("<s>what is", " two</s>"),
        ("what is ", "two"),
    ]:
        row = run(plain, {"prompt": prompt, "completion": completion})
        assert text_of(row) == "<s>what is two</s>"
        assert trained(row) == [" two</s>"]


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (  # It loops over numbers.
            "{% for n in range(messages | length) %}<|head|>{{ messages[n].role }}<|/head|>"
            "{{ messages[n].content }}<|eot|>{% endfor %}"
            "{% if add_generation_prompt %}<|head|>assistant<|/head|>{% endif %}",
            ["two<|eot|>", "six<|eot|>"],
        ),
        (  # It writes a question only when the answer comes.
            "{% for each in messages %}{% if each.role == 'assistant' %}"
            "[INST]{{ loop.previtem.content }}[/INST]{{ each.content }}</s>"
            "{% elif loop.last %}[INST]{{ each.content }}[/INST]{% endif %}{% endfor %}",
            ["two</s>", "six</s>"],
        ),
        (  # The next turn's token ends an answer.
            "{% for each in messages %}{{ '[INST]' if each.role == 'user' else '[/INST]' }}"
            "{{ each.content }}{% endfor %}{{ '[/INST]' if add_generation_prompt else '</s>' }}",
            ["two[INST]", "six</s>"],
        ),
        (  # It cannot prompt for an answer.
            "{% for each in messages %}{{ each.role + ': ' + each.content }}</s>\n{% endfor %}",
            [" two</s>", " six</s>"],
        ),
    ],
)
def test_unusual_templates(template, answers):
    assert trained(run(chat(template), {"messages": TWO_ROUNDS})) == answers


def test_a_template_whose_turns_cannot_be_located_is_refused():
    template = "{{ messages | map(attribute='content') | reverse | join(' ') }}"
    with pytest.raises(ArgumentError, match="cannot be located.*generation"):
        chat(template)
    assert (
        text_of(run(chat(template, train_on="all"), {"messages": TWO_ROUNDS})) == "six and two what"
    )


@pytest.mark.parametrize(
    "start",
    [
        "{% if %}",
        "{{ raise_exception('never') }}",
        "{{ messages.pop() }}",
        "{% set own = namespace(_a=1) %}",
        "{% set own = namespace() %}{% set own._a = 1 %}",
    ],
)
def test_a_template_that_cannot_run_is_refused_at_once(start):
    with pytest.raises(ArgumentError, match="chat template"):
        chat(start + LLAMA)


def test_a_template_gets_a_date_only_from_the_user():
    dated = "{{ strftime_now('%d %b %Y') }}" + LLAMA
    with pytest.raises(ArgumentError, match="date="):
        chat(dated)
    row = {"messages": TWO_ROUNDS}
    assert text_of(run(chat(dated, date="2025-01-31"), row)).startswith("31 Jan 2025<s>")
    with_default = "{{ strftime_now('%Y') if strftime_now is defined else 'once' }}" + LLAMA
    assert text_of(run(chat(with_default), row)).startswith("once<s>")


def test_named_templates_and_variables(tmp_path):
    named = {"default": "{{ mood }}" + LLAMA, "tool_use": CHATML, "short": MISTRAL}
    tokenizer = chats.for_transformers(named)
    row = {"messages": TWO_ROUNDS}
    moody = T.Chat(tokenizer, chat_template_kwargs={"mood": "glad"})
    assert text_of(run(moody, row)).startswith("glad<s>")
    assert text_of(run(moody, row | {"chat_template_kwargs": {"mood": "sad"}})).startswith("sad<s>")
    with_tools = expected(tokenizer, TWO_ROUNDS, TOOLS)
    assert lists(run(moody, row | {"tools": TOOLS})) == with_tools
    assert lists(run(T.Chat(tokenizer, tools=TOOLS), row)) == with_tools

    (tmp_path / "own.jinja").write_text(MISTRAL)
    for choice in ("short", tmp_path / "own.jinja"):
        assert trained(run(T.Chat(tokenizer, chat_template=choice), row)) == [
            " two</s>",
            " six</s>",
        ]
    with pytest.raises(ArgumentError, match="no chat template named 'long', only .*'short'"):
        T.Chat(tokenizer, chat_template="long")
    assert tokenizer.chat_template == named


def test_a_bare_tokenizer_needs_to_be_told_its_special_tokens():
    with pytest.raises(ArgumentError, match="which is its bos_token"):
        T.Chat(chats.tokenizer(), chat_template=LLAMA)
    told = T.Chat(chats.tokenizer(), chat_template=LLAMA, chat_template_kwargs={"bos_token": "<s>"})
    assert lists(run(told, {"messages": TWO_ROUNDS})) == expected(
        chats.for_transformers(LLAMA), TWO_ROUNDS
    )


def test_a_tokenizer_that_writes_chats_in_its_own_way_is_refused():
    tokenizer = chats.for_transformers(LLAMA)
    tokenizer.apply_chat_template = lambda *_, **__: "its own"
    with pytest.raises(ArgumentError, match="writes 'its own'"):
        T.Chat(tokenizer)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("a")]}, "no message of the assistant"),
        ({"messages": [user("a"), {"role": "bot", "content": "b"}]}, r"among \[user, bot\]"),
        ({"messages": [user("a"), assistant(None)]}, "has no content"),
        ({"messages": "hello"}, "list of records"),
        ({"messages": ["hello"]}, "must hold messages"),
        ({"messages": [user("\ud83d"), assistant("b")]}, "surrogate"),
        ({"messages": [user([{"type": "image"}]), assistant("b")]}, "part of type 'image'"),
        (
            {"messages": [{"role": "tool", "content": 3}, assistant("b")]},
            "chat template refuses it",
        ),
        ({"messages": [user("a"), assistant(3)]}, "content is 3"),
        ({"messages": [user("a"), calling(a=1)]}, "tool calls, which the chat template leaves"),
        ({"messages": TWO_ROUNDS, "tools": TOOLS}, "tools=None"),
        ({"conversations": [{"from": "robot", "value": "a"}]}, "from 'robot'"),
        ({"prompt": "<|im_start|>user\na", "completion": "b"}, "chat_template=False"),
        ({"chosen": "a", "rejected": "b"}, "no prompt"),
        ({"text": "a"}, "only values for 'text'.*field="),
    ],
)
def test_a_bad_chat_is_an_error(row, cause):
    without_tools = re.sub(r"tool(s|_calls)", "nothing", CHATML)
    with pytest.raises((DataError, ArgumentError), match=cause):
        run(chat(without_tools), row)


def test_a_bad_chat_is_named_and_spares_its_neighbours(tmp_path):
    rows = [{"messages": TWO_ROUNDS[: 1 if n == 2 else 2], "id": n} for n in range(5)]
    stream = chats.stream(chats.write_lines(tmp_path / "a.jsonl", rows), chat())
    with pytest.raises(raydl.SampleError, match=r"Sample 3 .*a.jsonl.*no message of the assistant"):
        list(loader(stream, 4, collate=PADDED))
    (batch,) = loader(stream, 4, collate=PADDED, on_error="replace")
    assert batch["id"].tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_pairs_are_padded_to_one_width(suffix, side, tmp_path):
    endings = [("six", "two and three and two"), ("it says six", "two")]
    rows = [
        {"prompt": TWO_ROUNDS[:3], "chosen": [assistant(good)], "rejected": [assistant(bad)]}
        for good, bad in endings
    ]
    path = chats.write_lines(tmp_path / f"pairs.{suffix}", rows)
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    padded = collate.Padded(side, value=7, mask="attention_mask")
    (batch,) = loader(chats.stream(path, chat()), 2, collate=padded)
    assert len({values.shape for each in batch.values() for values in each.values()}) == 1
    last = chat(train_on="last")
    for name, answers in zip(("chosen", "rejected"), zip(*endings, strict=True), strict=True):
        alone = [run(last, {"messages": [*TWO_ROUNDS[:3], assistant(each)]}) for each in answers]
        assert list(unpadded([batch[name]])) == list(map(lists, alone))
        assert (batch[name]["input_ids"][~batch[name]["attention_mask"]] == 7).all()


def test_a_pair_of_whole_chats_trains_on_where_they_differ():
    row = {"chosen": TWO_ROUNDS, "rejected": [*TWO_ROUNDS[:3], assistant("three")]}
    for more in ({}, {"prompt": "what", "messages": TWO_ROUNDS}):
        pair = run(chat(field=["chosen", "rejected"]), row | more)
        assert set(pair) == {"chosen", "rejected"}
        assert trained(pair["chosen"]) == ["six<|im_end|>"]
        assert trained(pair["rejected"]) == ["three<|im_end|>"]


def test_the_fingerprint_follows_what_decides_the_tokens():
    others = [chat(), chat(LLAMA), chat(train_on="last"), chat(tools=TOOLS), chat(field="talk")]
    assert len({each.fingerprint for each in others}) == len(others)
    assert chat().fingerprint == others[0].fingerprint
