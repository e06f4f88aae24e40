"""The program of a reader that its trainer has started without Ray."""

import contextlib
import os
import socket
import traceback
from typing import NamedTuple, NoReturn

from raydl.redaction import redact
from raydl.runtime.crash_search import Report
from raydl.runtime.pools.shell import ReaderShell
from raydl.runtime.transport import messages
from raydl.runtime.transport.pickling import Raised

# The kinds of message. The trainer sends a `ReaderConfig` and then calls.
CONFIG = b"s"
CALL = b"c"
RESULT = b"r"
REPORT = b"m"
FAILED_START = b"f"

_trainer: socket.socket


class MethodCall(NamedTuple):
    method: str
    args: tuple[object, ...]
    kwargs: dict[str, object]


class Outcome(NamedTuple):
    value: object = None
    error: Raised | None = None


def serve(connection: int, pipeline_file: int) -> NoReturn:
    """Answers the trainer's calls in order. Both arguments are file descriptors."""
    global _trainer
    _trainer = socket.socket(fileno=connection)
    _trainer.setblocking(True)
    _trainer.set_inheritable(False)
    try:
        with contextlib.suppress(EOFError, ConnectionError):  # The trainer has gone.
            _serve(pipeline_file)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # An ordinary exit would wait for the threads of the user's code.


def report(progress: Report) -> None:
    """Sends a report, which reaches the trainer even if this process crashes next."""
    messages.Outgoing(REPORT, progress).send(_trainer)


def _serve(pipeline_file: int) -> None:
    packed_config = messages.receive(_trainer).packed
    try:
        pipeline = messages.unpack(messages.map_file(pipeline_file))
        shell = ReaderShell(pipeline, messages.unpack(packed_config))
    except Exception:
        messages.Outgoing(FAILED_START, redact(traceback.format_exc())).send(_trainer)
        return
    os.close(pipeline_file)
    while True:
        _answer(shell, messages.receive(_trainer).packed).send(_trainer)


def _answer(shell: ReaderShell, packed_call: memoryview) -> messages.Outgoing:
    try:
        call: MethodCall = messages.unpack(packed_call)
        value = getattr(shell, call.method)(*call.args, **call.kwargs)
        return messages.Outgoing(RESULT, Outcome(value))
    except Exception as error:
        return messages.Outgoing(RESULT, Outcome(error=Raised.of(error)))
