"""Counts bytes at the file system, in whichever process reads them."""

from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem


class CountingFileSystem(LocalFileSystem):
    def __init__(self, log: Path) -> None:
        super().__init__()
        self._log = log

    def _open(self, path: str, *given: Any, **options: Any) -> Any:
        file = super()._open(path, *given, **options)
        read = file.read

        def counted(size: int = -1) -> bytes:
            data = read(size)
            with self._log.open("a") as lines:
                print(len(data), file=lines)
            return data

        file.read = counted
        return file
