"""The program of a reader that its trainer has started without Ray."""

import contextlib
import os
import socket
import traceback
from typing import NamedTuple

from raydl.redaction import redact
from raydl.runtime.crash_search import Report
from raydl.runtime.pools.shell import ReaderShell
from raydl.runtime.transport import messages
from raydl.runtime.transport.pickling import Raised

# Each message to the trainer starts with its kind, so that it can be routed without unpickling.
RESULT = b"r"
REPORT = b"m"
FAILED_START = b"f"

_trainer: socket.socket


class Outcome(NamedTuple):
    value: object = None
    error: Raised | None = None


def serve(connection: int, pipeline_file: int) -> None:
    """Answers the trainer's calls in order. Both arguments are file descriptors."""
    global _trainer
    _trainer = socket.socket(fileno=connection)
    _trainer.setblocking(True)
    _trainer.set_inheritable(False)
    with contextlib.suppress(EOFError, ConnectionError):  # The trainer has gone.
        packed_config = messages.receive(_trainer)
        try:
            shell = ReaderShell(messages.load(pipeline_file), messages.unpack(packed_config))
        except Exception:
            _send(FAILED_START, redact(traceback.format_exc()))
            return
        os.close(pipeline_file)
        while True:
            _trainer.sendall(_answer(shell, messages.receive(_trainer)))


def report(progress: Report) -> None:
    """What is in the socket reaches the trainer even if this process crashes next."""
    _send(REPORT, progress)


def _answer(shell: ReaderShell, call: memoryview) -> bytes:
    try:
        method, arguments = messages.unpack(call)
        return RESULT + messages.frame(Outcome(getattr(shell, method)(*arguments)))
    except Exception as error:
        return RESULT + messages.frame(Outcome(error=Raised.of(error)))


def _send(kind: bytes, value: object) -> None:
    _trainer.sendall(kind + messages.frame(value))
