"""One request's use of past responses, through `previous_response_id` and `item_reference`."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.openai.responses.store import ResponseStore
from expertd.server.limits import Limits

_SHOWN_CHARS = 80  # of an id that is not found


class NotStored(BadInput):
    """A request names a response or an item that the store does not have."""


class StoreSession:
    """A response is kept as the id of the one before it, its input as it was sent, and its output's ids.

    So a conversation takes room in proportion to its length, and each turn renews all of it.
    """

    def __init__(self, store: ResponseStore | None, key: str, limits: Limits) -> None:
        self._store, self._key, self._limits = store, key, limits
        self._read_ids: set[str] = set()
        self._read_bytes = 0
        self._input = b""  # to be kept

    @property
    def stores(self) -> bool:
        return bool(self._input)

    def recall(self, previous_id: str | None) -> list[Any]:
        """The items of the conversation up to the end of that response. Raises BadInput."""
        turns = []
        while previous_id:
            (previous_id, sent), output = self._read(previous_id, "previous_response_id", is_response=True)
            turns.append([*sent, *({"id": id} for id in output)])
        return [*self._followed(item for items in reversed(turns) for item in items)]

    def item(self, id: str, param: str = "input") -> Any:
        """Raises BadInput."""
        return self._read(id, param, is_response=False)

    def renew(self) -> None:
        """What has been read counts as used now."""
        if self._store and self._read_ids:
            self._store.renew(self._key, self._read_ids)

    def expect(self, previous_id: str | None, sent: Sequence[Any]) -> None:
        """Notes the input of a response that is to be kept."""
        if self._store and len(data := to_json([previous_id, sent])) < self._store.budget_bytes:
            self._store.wait_for_disk()
            self._input = data

    def keep(self, id: str, output: list[Json]) -> None:
        if self._store and self.stores:
            record = b"[%b,%b]" % (self._input, to_json([item["id"] for item in output]))
            self._store.put(self._key, id, {id: record} | {item["id"]: to_json(item) for item in output})

    def _followed(self, items: Iterator[Json]) -> Iterator[Any]:
        for item in items:
            yield self.item(item["id"], "previous_response_id") if is_reference(item) else item

    def _read(self, id: str, param: str, is_response: bool) -> Any:
        is_right_kind = id.startswith("resp_") == is_response
        data = self._store.get(self._key, id) if self._store and is_right_kind else None
        if data is None:
            raise NotStored(self._not_found(id), param)
        self._read_ids.add(id)
        self._read_bytes += len(data)
        if self._read_bytes > self._limits.max_body_mib * MIB:
            raise self._limits.refusal("max_body_mib", "The stored items come to too many MiB", param)
        return from_json(data)

    def _not_found(self, id: str) -> str:
        cause = (
            "It was not stored with this API key, or has been deleted by request, for room or for its age"
            if self._store
            else "This server stores no responses (--response-store-mib)"
        )
        fix = "send the whole conversation in input, with store set to false"
        return f"{id[:_SHOWN_CHARS]!r} was not found. {cause}: {fix}."


def is_reference(item: Json) -> bool:
    """It may leave its type out."""
    return (
        item.get("type") or ("id" in item and "role" not in item and "item_reference")
    ) == "item_reference"
