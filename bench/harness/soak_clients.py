"""The soak's clients. Each request has one right answer, so that a lost, doubled or foreign one shows."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from typing import Any

import httpx

from bench.models.pictures import image_part, picture, text_part
from bench.turns.workloads import long_prompt

HANG_SECONDS = 120
LONG_CHARACTERS = 3000  # a token each in the generated models' vocabulary
LONG_SHARE, IMAGE_SHARE, LEAVING_SHARE = 0.03, 0.1, 0.2


class Clients:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self.http = http
        self.outcomes = Counter[str]()
        self.answered = Counter[str]()  # by model, and by kind of prompt
        self.ids: list[str] = []
        self.sent = 0
        self._has_answered = defaultdict[str, asyncio.Event](asyncio.Event)

    async def next_answer(self, model: str) -> None:
        self._has_answered[model].clear()
        await self._has_answered[model].wait()

    async def ask(self, model: str, sees: bool, key: str, rng: random.Random) -> None:
        self.sent += 1
        name = f"request {self.sent}"
        kind, content = _content(name, sees, rng)
        body = {
            "model": model,
            "messages": [{"role": "user", "content": content}],
            "json_schema": {"const": name},
            "stream": rng.random() < 0.7,
            "temperature": 0,
        }
        timeout_seconds = rng.uniform(0, 0.5) if rng.random() < LEAVING_SHARE else HANG_SECONDS
        try:
            async with asyncio.timeout(timeout_seconds):
                outcome = await self._outcome(body, name, key)
        except TimeoutError:
            outcome = "hung" if timeout_seconds == HANG_SECONDS else "left"
        except httpx.HTTPError as error:
            outcome = f"broken: {error!r}"
        self.outcomes[outcome] += 1
        if outcome == "answered":
            self.answered.update([model, kind])
            self._has_answered[model].set()

    async def _outcome(self, body: dict[str, Any], name: str, key: str) -> str:
        headers = {"Authorization": f"Bearer {key}"}
        async with self.http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as response:
            self.ids.append(request_id := response.headers["x-request-id"])
            lines = [line.removeprefix("data: ") async for line in response.aiter_lines() if line]
        events = [json.loads(line) for line in lines if line != "[DONE]" and not line.startswith(":")]
        choices = [choice for event in events for choice in event.get("choices", ())]
        text = "".join((each.get("delta") or each.get("message", {})).get("content", "") for each in choices)
        replies = [event for event in events if "error" not in event]
        if not json.dumps(name).startswith(text.strip()) or any(
            not reply["id"].endswith(request_id) or reply["model"] != body["model"] for reply in replies
        ):
            return "foreign"
        ends = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
        ends += [event["error"]["code"] for event in events if "error" in event]
        if ends == ["stop"] and text.strip() == json.dumps(name):
            return "answered"
        return "killed" if ends == ["engine_failed"] else f"broken: {ends}"


def _content(name: str, sees: bool, rng: random.Random) -> tuple[str, str | list[dict[str, Any]]]:
    draw = rng.random()
    if draw < LONG_SHARE:
        return "long", long_prompt(rng.randrange(10**6), LONG_CHARACTERS)
    if sees and draw < LONG_SHARE + IMAGE_SHARE:
        image = picture(f"#{rng.randrange(1 << 24):06x}", (rng.randint(32, 128), rng.randint(32, 128)))
        return "image", [image_part("chat", image), text_part(name)]
    return "short", name + " and so on" * rng.randrange(20)
