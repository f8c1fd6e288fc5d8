"""Times servers one after the other, since two cannot share a card."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from expertd.engine.protocol.errors import UserError
from expertd.server.bench.client import Client, IdsClient, TimedReply
from expertd.server.bench.clock import HostClock
from expertd.server.bench.endpoint import Endpoint, ServerError
from expertd.server.bench.notes import cache_use, doubts
from expertd.server.bench.results import TOTAL, RacePlan, ServerRun, decode_speed
from expertd.server.bench.servers import ReadyServer, Server
from expertd.server.bench.workloads import AgentConversation, ParallelReplies, Workload

# A system prompt, a tool's short result and a file. Three rounds of it fit in 8,192 tokens of context, and
# in five minutes for two servers with a model of 60 GB.
CONVERSATION = AgentConversation(((4000, 100), (4500, 120), (6100, 100)))
WARM_UP = AgentConversation(((100, 32),))  # fills an expert cache, and has a driver load its kernels
BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}"


def parallel_replies(streams: int) -> ParallelReplies:
    return ParallelReplies(streams, prompt_tokens=200, reply_tokens=128, stagger=37)


@dataclass
class Race:
    plan: RacePlan
    rounds: int
    start_seconds: float
    model_name: str | None = None
    characters_per_token: float | None = None  # the first server's, so that all get the same text

    def run(self, server: Server) -> ServerRun:
        label, steps = f"Starting {server.name}", 1 + self.rounds * self.plan.workload.requests
        with tqdm(desc=label, total=steps, bar_format=BAR, disable=None, leave=False, miniters=0) as bar:
            try:
                with server.open(self.start_seconds, lambda: bar.update(0)) as ready:
                    bar.set_description_str(f"Timing {server.name}")
                    run = self._time(server, ready, bar.update)
                    bar.set_description_str(f"Stopping {server.name}")
            except ServerError as error:
                raise UserError(f"{server.name} {error}") from None
        print(f"{server.name} took {run.seconds[TOTAL]:.1f} s a round.", file=sys.stderr)
        return run

    def _time(self, server: Server, ready: ReadyServer, advance: Callable[[], object]) -> ServerRun:
        plan, endpoint = self.plan, ready.endpoint
        model = _choose(endpoint.models(), self.model_name)
        properties = endpoint.describe("/props")
        _check_context(plan.workload, model, properties)
        client = self._warm_client(endpoint, model.get("id"))
        advance()

        answers: list[list[TimedReply[float]]] = []

        def record(answer: TimedReply[float]) -> None:
            answers[-1].append(answer)
            advance()

        client.on_answer, rounds = record, []
        for _ in range(self.rounds):
            answers.append([])
            rounds.append(plan.workload.play(client, plan.reply_tokens))
        placement = endpoint.describe("/status").get("placement", {}) if _is_expertd(model) else {}
        return ServerRun(
            name=server.name,
            command=server.shown,
            model=model.get("id"),
            placement=placement.get("reasons", []),
            start_seconds=ready.start_seconds,
            characters_per_token=self.characters_per_token,
            rounds=rounds,
            decode_tokens_per_second=decode_speed(plan.workload, rounds),
            cache=cache_use([answer for each in answers for answer in each]),
            notes=[*_cautions(server, plan.workload, properties, placement), *doubts(plan, answers)],
        )

    def _warm_client(self, endpoint: Endpoint, model: str | None) -> Client[float]:
        kind = IdsClient if self.plan.token_ids else Client
        client: Client[float] = kind(endpoint, HostClock(), {"model": model} if model else {})
        if not self.plan.token_ids:
            # A token may be one character, and the sample must fit wherever the workload does.
            client.sample_characters = min(client.sample_characters, self.plan.workload.longest_request // 2)
            self.characters_per_token = self.characters_per_token or client.characters_per_token
            client.characters_per_token = self.characters_per_token
        WARM_UP.play(client, self.plan.reply_tokens)
        return client


def _choose(models: Sequence[dict[str, Any]], name: str | None) -> dict[str, Any]:
    """A server with one model gets that model's name, since --model-name may be meant for the other."""
    if len(models) == 1:
        return models[0]
    if name:
        return next((each for each in models if each.get("id") == name), {"id": name})
    if models:
        names = ", ".join(repr(each.get("id")) for each in models)
        raise ServerError(f"has several models: choose one of {names} with --model-name")
    return {}


def _is_expertd(model: dict[str, Any]) -> bool:
    return model.get("owned_by") == "expertd"


def _check_context(workload: Workload, model: dict[str, Any], properties: dict[str, Any]) -> None:
    """Before the race, where the server tells."""
    size = model.get("max_model_len") or (properties.get("default_generation_settings") or {}).get("n_ctx")
    if isinstance(size, int) and 0 < size <= workload.longest_request:
        raise ServerError(
            f"has a context of {size:,} tokens for a request, and the race needs more than "
            f"{workload.longest_request:,}: raise its -c, or give shorter --turns"
        )


def _cautions(
    server: Server, workload: Workload, properties: dict[str, Any], placement: dict[str, Any]
) -> Iterator[str]:
    if placement.get("emulated") or "Emulated0" in server.shown:
        yield "It ran on the emulated GPU, whose speed says nothing of a real one."
    if isinstance(slots := properties.get("total_slots"), int) and slots < workload.streams:
        yield f"It works on only {slots} of the {workload.streams} streams at once: raise its -np."
