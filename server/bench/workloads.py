"""What a race asks of a server. Each workload's `play` gives the time of each of its phases."""

import json
import operator
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import ClassVar, NamedTuple

from expertd.engine.protocol.errors import UserError
from expertd.server.bench.client import Client
from expertd.server.bench.clock import T
from expertd.server.files import read_text

FIRST_PROMPT, LATER_PROMPTS, DECODE = "first_prompt", "later_prompts", "decode"


class Turn(NamedTuple):
    new_tokens: int
    keeps_reply: bool  # the last one; otherwise the client dropped it as thinking
    reply_tokens: int
    prompt_tokens: int


@dataclass(frozen=True)
class AgentConversation:
    lengths: tuple[tuple[int, int], ...]  # of each request's prompt and reply, in tokens
    streams: ClassVar[int] = 1

    def __str__(self) -> str:
        return (
            f"a conversation of {len(self.lengths)} turn{'s' * (len(self.lengths) > 1)}, which begins with "
            f"{self.lengths[0][0]:,} tokens and ends with {sum(self.lengths[-1]):,}"
        )

    @property
    def requests(self) -> int:
        return len(self.lengths)

    @property
    def longest_request(self) -> int:
        return max(map(sum, self.lengths))

    @property
    def context(self) -> int:
        return self.longest_request

    @property
    def decoded_tokens(self) -> int:
        """A reply's first token comes out of its prompt."""
        return sum(reply - 1 for _, reply in self.lengths)

    def turns(self) -> list[Turn]:
        turns = []
        for (last_prompt, last_reply), (prompt, reply) in zip(
            [(0, 0), *self.lengths], self.lengths, strict=False
        ):
            keeps_reply = prompt > last_prompt + last_reply
            turns.append(Turn(prompt - last_prompt - last_reply * keeps_reply, keeps_reply, reply, prompt))
        return turns

    def play(self, client: Client[T], longest_reply: int | None = None) -> dict[str, T]:
        """A reply that is cut short counts for its whole length."""
        phases = dict.fromkeys((FIRST_PROMPT, LATER_PROMPTS, DECODE), client.clock.read() * 0)
        prompt, reply, tokens = client.new_prompt(), "", 0
        for number, turn in enumerate(self.turns()):
            if turn.keeps_reply:
                prompt.add_reply(reply, tokens)
            prompt.add(turn.new_tokens)
            tokens = min(turn.reply_tokens, longest_reply or turn.reply_tokens)
            answer = client.complete(prompt.content, tokens)
            phases[LATER_PROMPTS if number else FIRST_PROMPT] += answer.prompt
            phases[DECODE] += answer.decode * ((turn.reply_tokens - 1) / max(1, tokens - 1))
            reply = answer.text
        return phases


@dataclass(frozen=True)
class ParallelReplies:
    """Decode alone, for several clients at once."""

    streams: int
    prompt_tokens: int = 2000
    reply_tokens: int = 300
    # Each prompt is this much longer than the last. Where routing goes by position, prompts of one length
    # would all choose the same experts.
    stagger: int = 150

    def __str__(self) -> str:
        return f"replies of {self.reply_tokens} tokens, {self.streams} at once"

    @property
    def requests(self) -> int:
        return 2 * self.streams

    @property
    def longest_request(self) -> int:
        return self._lengths()[-1] + self.reply_tokens

    @property
    def context(self) -> int:
        return sum(self._lengths()) + self.decoded_tokens

    @property
    def decoded_tokens(self) -> int:
        return self.streams * self.reply_tokens

    def play(self, client: Client[T], longest_reply: int | None = None) -> dict[str, T]:
        tokens = min(self.reply_tokens, longest_reply or self.reply_tokens)
        prompts: list[str | list[int]] = []
        for length in self._lengths():
            (prompt := client.new_prompt()).add(length)
            prompts.append(prompt.content)
        _together(client, prompts, 32)  # so that the prompts are in the server's cache
        return {DECODE: _together(client, prompts, tokens) * (self.reply_tokens / tokens)}

    def _lengths(self) -> list[int]:
        return [self.prompt_tokens + self.stagger * index for index in range(self.streams)]


Workload = AgentConversation | ParallelReplies


def total(phases: Mapping[str, T]) -> T:
    return reduce(operator.add, phases.values())


def read_conversations(path: Path, names: Sequence[str]) -> dict[str, AgentConversation]:
    """Those with these names, or else the first."""
    try:
        found = {
            name: AgentConversation(tuple((int(prompt), int(reply)) for prompt, reply in lengths))
            for name, lengths in json.loads(read_text(path, "the turns file")).items()
        }
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(f"{path} does not hold conversations ({error}): --help shows their form.") from None
    names = names or list(found)[:1]
    if not names or not set(names) <= set(found):
        raise UserError(f"Choose a conversation from those in {path}: {', '.join(found) or 'it has none'}.")
    for name in names:
        turns = found[name].turns()
        if not turns or any(min(turn.new_tokens, turn.reply_tokens) < 1 for turn in turns):
            raise UserError(
                f"In {name}, each request needs a reply, and a longer prompt than the last one's."
            )
    return {name: found[name] for name in names}


def _together(client: Client[T], prompts: Sequence[str | list[int]], tokens: int) -> T:
    began, pool = client.clock.read(), ThreadPoolExecutor(len(prompts))
    try:
        list(pool.map(lambda prompt: client.complete(prompt, tokens, alone=False), prompts))
    finally:
        pool.shutdown(wait=False)  # Ctrl-C must not wait for the replies
    return client.clock.read() - began
