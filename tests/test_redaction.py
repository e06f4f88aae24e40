"""No password or signature appears in anything that raydl prints."""

import json
import time
import traceback
from pathlib import Path

import pytest

import raydl
from raydl import cli, sources
from raydl.errors import warn
from raydl.redaction import redact
from raydl.storage.stores import Locator
from tests.helpers.support import loader

SIGNED = "https://127.0.0.1:9/a.tar?X-Amz-Credential=HUSH1&X-Amz-Signature=HUSH2"
# None of these names a store that raydl would connect to.
UNUSABLE = [
    "sftp://me:HUSH@127.0.0.1/x",
    "sftp://me:HU/SH@HUSH@127.0.0.1/x",
    "s4://KEY:HUSH/HUSH@bucket",
    " s3://KEY:123/HUSH@bucket/x",
    f" {SIGNED}",
    SIGNED.replace("https", "htps"),
    SIGNED.replace("://", ":/"),
    SIGNED.replace("://", "//"),
    SIGNED.removeprefix("https://"),
    Path("https://me:HUSH@127.0.0.1:9/a.tar?t=HUSH"),
    Path("https://HUSH@127.0.0.1:9/a.tar"),
    "me:HUSH@127.0.0.1/x",
]
TAKERS = {
    "Loader": lambda path: raydl.Loader(path, global_batch_size=1),
    "Stream": lambda path: sources.Stream(path, shuffle_buffer=0),
    "Parquet": lambda path: sources.Parquet([path]),
    "ImageFolder": sources.ImageFolder,
    "Coco": lambda path: sources.Coco(path, path),
    "Mix": sources.Mix,
    "filesystem": lambda path: sources.WebDataset("x", filesystem=path),
    "sampler": lambda path: raydl.Loader(range(4), global_batch_size=path),
    "a column": lambda path: list(loader(sources.Table({"p": [str(path)]}, {"x": "{p}"}), 1)),
}


def printed(caught):
    """The traceback, with its causes and notes."""
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("take", TAKERS)
def test_no_argument_error_shows_a_secret(take):
    for path in UNUSABLE:
        with pytest.raises(raydl.RaydlError) as caught:
            TAKERS[take](path)
        assert "HU" not in printed(caught), path


def test_the_command_line_shows_none(capsys):
    for path in UNUSABLE:
        assert cli.main(["inspect", str(path), "--json"]) == 2
        out, err = capsys.readouterr()
        assert json.loads(out)["error"] and "HU" not in out + err


def fetch(index):
    if index:
        return index
    try:
        raise OSError(2, "No such file", SIGNED)
    except OSError as error:
        raise RuntimeError(f"403 for url: {SIGNED}") from error


def test_an_error_of_the_users_own_code_shows_none(caplog):
    source = sources.Function(fetch, 4)
    with pytest.raises(raydl.SampleError, match=r"403 for url: https://127.0.0.1:9/a.tar") as error:
        list(loader(source, 4))
    assert "HUSH" not in printed(error) + error.value.cause

    tolerant = loader(source, 4, on_error="replace")
    list(tolerant)
    shown = caplog.text + tolerant.stats() + str(tolerant.metrics())
    assert "403 for url" in shown and "HUSH" not in shown


def test_a_warning_shows_none():
    with pytest.warns(raydl.RaydlWarning, match=r"^Slow: https://127.0.0.1:9/a.tar\?\*\*\*\.$"):
        warn(f"Slow: {SIGNED}.")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("not 's3://KEY:SEC/RET@bucket/x'.", "not 's3://***@bucket/x'."),
        ("cut off: 'sftp://me:SECR", "cut off: 'sftp://***"),
        ("(https://host:8443/x?token) is gone", "(https://host:8443/x?***) is gone"),
        ("retries exceeded with url: /x?a=b (why)", "retries exceeded with url: /x?*** (why)"),
        ("az://box/x?sv=1&sig=2, and more", "az://box/x?***, and more"),
    ],
)
def test_the_rest_of_the_message_stays(text, shown):
    assert redact(text) == shown == redact(shown)


@pytest.mark.parametrize(
    "text",
    [
        "data/part-??.jsonl matches nothing",
        "s3://bucket/part-?.parquet matches nothing",
        "s3://bucket/2024-01-01T10:00:00/icon@2x.png",
        "http://host:8000/icon@2x.png and http://[2001:db8::1]:80/x",
        "Cannot read https://host: it is down. Is it?",
        "hf://datasets/owner/name@main/x and abfs://box@account.dfs.core.windows.net/x",
        "/photos/cat.jpg?w=640 by someone@example.org",
        "file:///photos/a:b.jpg",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize("piece", ["a:", "a:b@", "s3://a:", "a://b:c", "http://", "a//", "?a"])
def test_a_long_word_takes_linear_time(piece):
    start = time.process_time()
    shown = redact(f"{piece * 30_000} sftp://me:HUSH@host/x")
    assert time.process_time() - start < 1
    assert shown.endswith(" sftp://***@host/x")


@pytest.mark.parametrize("written", ["SE/CR+ET", "SE%2FCR%2BET"])
def test_a_secret_key_may_hold_a_slash(written):
    query = "?region=us-east-1&endpoint_override=127.0.0.1:9"
    store, path = Locator()(f"s3://KEY:{written}@bucket/data{query}")
    (options,) = store._filesystem.__reduce__()[1]
    assert (options["secret_key"], path) == ("SE/CR+ET", "bucket/data")
