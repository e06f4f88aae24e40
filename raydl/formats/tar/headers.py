"""Makes tarfile report a damaged archive, which it would otherwise read as a short one."""

import tarfile
from typing import Any


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive.

    Archives are opened with `ignore_zeros`, so that those joined by `cat` are read to the end.
    """

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        offset = archive.fileobj.tell()
        follows_end_marker = getattr(archive, "zeros_end_at", None) == offset
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError":
                archive.zeros_end_at = offset + tarfile.BLOCKSIZE
                raise
            if follows_end_marker and kind in ("EmptyHeaderError", "TruncatedHeaderError"):
                return None
            raise tarfile.ReadError(f"{error} at offset {archive.offset}") from None

    def _proc_member(self, archive: object) -> Any:
        if self.type in b"xgXLK" and self.size > 1 << 20:  # tarfile would read it whole.
            raise tarfile.ReadError(f"a header of {self.size} bytes at offset {self.offset}")
        return super()._proc_member(archive)  # type: ignore[misc]
