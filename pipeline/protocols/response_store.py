"""Remembers recent responses, for `previous_response_id` and item references."""

import threading
from collections import OrderedDict

import msgspec

from strata.model.text.chat import Json

_CAPACITY = 256 << 20


class ResponseStore:
    """Holds JSON text, so its size is known. The least recently used response goes first. Thread-safe."""

    def __init__(self, capacity: int = _CAPACITY) -> None:
        self._capacity, self._size = capacity, 0
        self._entries: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()
        self._lock = threading.RLock()

    def add(self, response: Json, messages: list[Json]) -> None:
        """`messages` is the whole conversation before the response, so no entry depends on another."""
        entry = msgspec.json.encode(response), msgspec.json.encode(messages)
        with self._lock:
            self._entries[response["id"]] = entry
            self._size += sum(map(len, entry))
            while self._size > self._capacity:
                self.remove(next(iter(self._entries)))

    def find(self, response_id: str) -> tuple[bytes, bytes] | None:
        """The response and its messages, as JSON text."""
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
            return self._entries.get(response_id)

    def remove(self, response_id: str) -> bool:
        with self._lock:
            entry = self._entries.pop(response_id, ())
            self._size -= sum(map(len, entry))
            return bool(entry)
