"""Collects and decodes a JSON body within limits on its bytes and its values."""

import codecs
import json

import msgspec

from strata.pipeline.protocols.bodies import MAX_VALUES, too_many_values
from strata.pipeline.protocols.errors import Rejection
from strata.shm.errors import InputError

_BYTES_PER_VALUE = 100  # about what Python needs for a small list, dict or string


class JsonBody:
    """Counts values as the chunks arrive.

    The decoder holds the GIL, and 16 MiB of `[],` would take it a second and hundreds of megabytes.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._data = bytearray()
        self._bytes = self._values = 0
        self._in_string = self._in_escape = False

    @property
    def memory(self) -> int:
        """An estimate for the decoded body."""
        return self._bytes + self._values * _BYTES_PER_VALUE

    def check_length(self, length: int) -> None:
        if length > self._max_bytes:
            raise Rejection(413, f"the body is larger than {self._max_bytes} bytes", "request_too_large")

    def add(self, chunk: bytes) -> None:
        self._bytes += len(chunk)
        self.check_length(self._bytes)
        self._data += chunk
        text = (b"\\" * self._in_escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._in_escape = text.endswith(b"\\")
        pieces = text.split(b'"')  # they lie outside and inside of strings in turn
        outside = b"".join(pieces[self._in_string :: 2])
        self._in_string ^= len(pieces) % 2 == 0
        self._values += sum(map(outside.count, (b",", b"[", b"{")))
        if self._values > MAX_VALUES:
            raise too_many_values()

    def decode(self) -> object:
        data, self._data = self._data.removeprefix(codecs.BOM_UTF8), bytearray()
        try:
            try:
                return msgspec.json.decode(data)
            except msgspec.DecodeError:
                # JavaScript agents cut tool output in the middle of an emoji, and send the half as an escape.
                # msgspec refuses that, and it would stay in their history. The half becomes "?".
                lenient = json.dumps(json.loads(data.decode()), ensure_ascii=False)
                return msgspec.json.decode(lenient.encode(errors="replace"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not JSON in UTF-8: {error}", "invalid_json") from None
