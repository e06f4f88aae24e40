"""`Tokenize` against the tokenizers themselves."""

import pickle
import shutil

import numpy as np
import pytest

import raydl
from raydl import collate
from raydl import transforms as T
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from tests.helpers import chats
from tests.helpers.support import loader, run_script

TEXTS = ["", "six", " the user asks what is two times three \n", "café 你好 🙂</s> and"]


def tokens(transform, text):
    return transform({"text": text}, np.random.default_rng(0))["input_ids"].tolist()


@pytest.mark.parametrize("form", ["tokenizers", "Transformers", "folder", "file"])
def test_saved_truncation_and_padding_are_ignored(form, tmp_path):
    wanted = [chats.tokenizer().encode(text).ids for text in TEXTS]
    wrapped = chats.for_transformers()
    backend = wrapped.backend_tokenizer
    backend.enable_truncation(3)
    backend.enable_padding(length=40, pad_token=chats.EOS)
    folder = tmp_path / "model"
    wrapped.save_pretrained(folder)
    before = backend.to_str()
    forms = {"tokenizers": backend, "Transformers": wrapped, "folder": folder}
    transform = T.Tokenize(forms.get(form, str(folder / "tokenizer.json")))
    shutil.rmtree(folder)

    rows = [{"text": text, "id": n} for n, text in enumerate(TEXTS)]
    copy = pickle.loads(pickle.dumps(transform))
    stream = chats.stream(chats.write_lines(tmp_path / "a.jsonl", rows), copy)
    (batch,) = loader(stream, 4, collate={"input_ids": collate.List()})
    assert set(batch) == {"id", "input_ids"}
    assert [ids.tolist() for ids in batch["input_ids"]] == wanted
    assert backend.to_str() == before
    assert transform.fingerprint == T.Tokenize(chats.tokenizer()).fingerprint


def test_special_tokens_are_added_once():
    tokenizer = chats.tokenizer()
    six = tokenizer.encode("six").ids
    assert tokens(T.Tokenize(tokenizer), "<s>six") == tokens(T.Tokenize(tokenizer), b"six") == six
    assert tokens(T.Tokenize(tokenizer, add_special_tokens=False), "six") == six[1:]


def test_a_tokenizer_written_in_python():
    import transformers

    tokenizer = transformers.ByT5Tokenizer()
    assert tokens(T.Tokenize(tokenizer), "café") == tokenizer("café")["input_ids"]
    with pytest.raises(ArgumentError, match="fast tokenizer"):
        T.Chat(tokenizer, chat_template=chats.CHATML)


def test_a_state_knows_the_tokenizer_by_its_content(tmp_path):
    path = chats.write_lines(tmp_path / "a.jsonl", [{"text": "six"}] * 8)

    def make(tokenizer):
        return loader(chats.stream(path, T.Tokenize(tokenizer)), 2)

    first = make(chats.tokenizer())
    next(iter(first))
    state = first.state_dict()
    resumed = make(chats.for_transformers())
    resumed.load_state_dict(state)
    assert len(list(resumed)) == 3

    extended = chats.tokenizer()
    extended.add_tokens(["seven"])  # No row that was read shows it.
    with pytest.raises(raydl.StateMismatchError, match="Tokenize#"):
        make(extended).load_state_dict(state)


def test_readers_do_not_import_transformers(tmp_path):
    transform = T.Chat(chats.for_transformers(chats.without_marks(chats.CHATML)))
    (tmp_path / "chat").write_bytes(pickle.dumps(transform))
    script = """
import pickle, sys, numpy
chat = pickle.load(open(sys.argv[1], "rb"))
row = chat({"prompt": "what", "completion": "six"}, numpy.random.default_rng())
print(len(row), "transformers" in sys.modules)
"""
    assert run_script(script, tmp_path / "chat").split() == ["2", "False"]


def test_what_cannot_be_tokenized(tmp_path):
    tokenizer = chats.tokenizer()
    for value, cause in [(None, "holds None"), (b"\xff", "not UTF-8"), ("\ud83d", "surrogate")]:
        with pytest.raises(DataError, match=cause):
            tokens(T.Tokenize(tokenizer), value)
    with pytest.raises(ArgumentError, match="no field 'text', only 'body'"):
        loader([{"body": "six"}], 1, transform=[T.Tokenize(tokenizer)])
    with pytest.raises(ArgumentError, match="Cannot load the tokenizer"):
        T.Tokenize(tmp_path / "tokenizer.json")
    with pytest.raises(ArgumentTypeError, match="sources.batched"):
        T.Tokenize(str.split)
    tokenizer.model.dropout = 0.1
    with pytest.raises(ArgumentError, match="dropout"):
        T.Tokenize(tokenizer)


def test_only_labels_of_tokens_are_padded_with_minus_100():
    rows = [{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [7], "labels": [7]}]

    def padding(rows, chosen):
        (batch,) = loader(rows, 2, collate=chosen)
        return batch["labels"][~batch["labels_mask"]].tolist()

    assert padding(rows, collate.Padded(value=9)) == [-100]
    assert padding(rows, dict.fromkeys(rows[0], collate.Padded())) == [-100]
    assert padding(rows, dict.fromkeys(rows[0], collate.Padded(value=0))) == [0]
    assert padding([row | {"input_ids": [1, 2, 3]} for row in rows], collate.Padded()) == [0]
