"""Gives zarr 3 the kind of store that it reads from. Importing this module needs that version."""

import asyncio
from collections.abc import Iterable
from typing import Any, NoReturn

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from raydl.formats.arrays.zarr_arrays import Keys


class KeysStore(Store):
    supports_writes = False
    supports_partial_writes = False
    supports_deletes = False
    supports_listing = False

    def __init__(self, keys: Keys) -> None:
        super().__init__(read_only=True)
        self._keys = keys

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if self._keys.is_remote:
            data = await asyncio.to_thread(self._keys.read, key, _as_slice(byte_range))
        else:
            data = self._keys.read(key, _as_slice(byte_range))
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return key in self._keys

    def _refuse(self, *given: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("This store only reads the keys that it is asked for.")

    set = set_partial_values = delete = list = list_prefix = list_dir = _refuse


def _as_slice(request: object) -> slice:
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    if isinstance(request, OffsetByteRequest):
        return slice(request.offset, None)
    if isinstance(request, SuffixByteRequest):
        return slice(-request.suffix, None)
    assert request is None
    return slice(None)
