"""A real S3 server on 127.0.0.1, behind a proxy that can delay, cut and refuse requests."""

import contextlib
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

from testbed import programs

ACCESS_KEY, SECRET_KEY = "testaccesskey", "testsecretkey"
_METHODS = (b"GET ", b"HEAD ")
EXPIRED = (400, "ExpiredToken", "The provided token has expired.")
SLOW_DOWN = (503, "SlowDown", "Please reduce your request rate.")
Refusal = tuple[int, str, str]


class Proxy:
    """Its attributes can be changed while it runs."""

    def __init__(self, upstream: int) -> None:
        self.delay = 0.0  # Seconds added to each request.
        self.down = False
        self.cuts_left = 0  # Responses to break off after their first bytes.
        self.refuse: Callable[[bytes], Refusal | None] = lambda request: None
        self.requests = self.bytes_sent = 0
        self._counting = threading.Lock()
        self._upstream = upstream
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def filesystem(self, access_key: str = ACCESS_KEY, attempts: int = 3) -> S3FileSystem:
        address = f"http://127.0.0.1:{self.port}"
        keys = {"access_key": access_key, "secret_key": SECRET_KEY}
        return S3FileSystem(
            endpoint_override=address,
            region="us-east-1",
            retry_strategy=AwsStandardS3RetryStrategy(attempts),
            **keys,
        )

    def s3fs(self, **options: Any) -> Any:
        """It makes one attempt at each request."""
        import s3fs

        filesystem = s3fs.S3FileSystem(
            endpoint_url=f"http://127.0.0.1:{self.port}",
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"retries": {"total_max_attempts": 1}},
            **{"key": ACCESS_KEY, "secret": SECRET_KEY, **options},
        )
        filesystem.retries = 1
        return filesystem

    def uri(self, path: str) -> str:
        query = f"endpoint_override=127.0.0.1:{self.port}&scheme=http&region=us-east-1"
        return f"s3://{ACCESS_KEY}:{SECRET_KEY}@{path}?{query}"

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._upstream))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, asking: bool) -> None:
        with source, contextlib.suppress(OSError):
            while (data := source.recv(1 << 18)) and not self.down:
                if asking and data.startswith(_METHODS):
                    self.requests += 1
                    time.sleep(self.delay)
                    if refusal := self.refuse(data):
                        source.sendall(_error(*refusal, has_body=data.startswith(b"GET ")))
                        continue
                elif not asking and self.cuts_left > 0 and len(data) > 1000:
                    self.cuts_left -= 1
                    sink.sendall(data[:900])
                    break
                with self._counting:
                    self.bytes_sent += 0 if asking else len(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _error(status: int, code: str, message: str, has_body: bool) -> bytes:
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>" * has_body
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Content-Type: application/xml\r\n\r\n{body}".encode()


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[int]:
    """Each subfolder is a bucket. Gives the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    rclone = programs.require("rclone")
    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", f"{ACCESS_KEY},{SECRET_KEY}"]
    options += ["--etag-hash", "", "--config", os.devnull]  # Or it hashes a file for each request.
    command = [rclone, "serve", "s3", str(folder), *options]
    server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        assert server.poll() is None, "rclone did not start."
        yield port
    finally:
        server.terminate()
        server.wait()
