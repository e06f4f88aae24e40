"""An HTTP server on 127.0.0.1 that can lack features, and drop, delay and truncate responses."""

import contextlib
import gzip
import ssl
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit


class Server(ThreadingHTTPServer):
    """Serves a folder, and has no HEAD. Its attributes can be changed while it runs.

    `/moved/PATH` redirects to `/PATH`, `/loop` to itself, and `/get?file=PATH` serves that file.
    """

    request_queue_size = 512

    def __init__(self, root: Path, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.root, self._scheme = root, "https" if tls else "http"
        self.ranges = True
        self.framing = "length"  # Or "chunked", or "close".
        self.gzip = False
        self.version: str | None = "ETag"  # Or "Last-Modified".
        self.signature: str | None = None  # What the query's Signature must be.
        self.authorization: str | None = None
        # For the next requests: a status, "drop", "delay", "truncate", or None for no fault.
        self.faults: deque[int | str | None] = deque()
        self.fault_headers: dict[str, str] = {}  # Sent with a status from `faults`.
        self.delay = 0.3
        self.sent: list[tuple[str, int]] = []  # The path and body size of each good response.
        self.connections = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def bytes_sent(self) -> int:
        return sum(size for _, size in self.sent)

    def url(self, path: str) -> str:
        return f"{self._scheme}://127.0.0.1:{self.server_port}/{path}"

    def process_request(self, *given: Any) -> None:
        self.connections += 1
        super().process_request(*given)

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # A client may hang up.
            super().handle()

    def log_message(self, *given: Any) -> None:
        pass

    def do_GET(self) -> None:
        server, url, fault = self.server, urlsplit(self.path), None
        with contextlib.suppress(IndexError):
            fault = server.faults.popleft()
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        path = server.root / query.get("file", unquote(url.path).lstrip("/"))
        login = self.headers["Authorization"]
        if fault == "delay":
            time.sleep(server.delay)
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, int):
            self._answer(fault, server.fault_headers)
        elif url.path.startswith(("/moved/", "/loop")):
            self._answer(302, {"Location": self.path.removeprefix("/moved")})
        elif (query.get("Signature"), login) != (server.signature, server.authorization):
            self._answer(403)
        elif not path.is_file():
            self._answer(404)
        else:
            self._send_file(path, is_cut=fault == "truncate")

    def _send_file(self, path: Path, is_cut: bool) -> None:
        server, status = self.server, path.stat()
        versions = {
            "ETag": f'"{status.st_mtime_ns:x}"',
            "Last-Modified": self.date_time_string(status.st_mtime),
        }
        headers = {name: value for name, value in versions.items() if name == server.version}
        code, start, stop = 200, 0, status.st_size
        if server.ranges and (wanted := self.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            code, start, stop = 206, first, min(last + 1, stop)
            if start >= stop:
                return self._answer(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        if server.gzip:
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        server.sent.append((str(path.relative_to(server.root)), len(body)))
        self._answer(code, headers, body, server.framing, is_cut)

    def _answer(
        self,
        code: int,
        headers: dict[str, str] | None = None,
        body: bytes = b"",
        framing: str = "length",
        is_cut: bool = False,
    ) -> None:
        framed = {
            "length": {"Content-Length": str(len(body))},
            "chunked": {"Transfer-Encoding": "chunked"},
            "close": {"Connection": "close"},
        }
        self.send_response(code)
        for name, value in ((headers or {}) | framed[framing]).items():
            self.send_header(name, value)
        self.end_headers()
        if framing == "chunked":
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.wfile.write(body[: len(body) // 2] if is_cut else body)
        self.close_connection |= is_cut
