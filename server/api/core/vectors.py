"""The request path of an embedder or a reranker: from inputs to a vector for each."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import Request

from expertd.engine.client.generations import Generation
from expertd.engine.protocol.config import Pooling
from expertd.engine.protocol.messages import PACKED_TOKEN_BYTES, Embed, Failed, Finished, Generate, Vectors
from expertd.engine.protocol.text import BadInput
from expertd.engine.protocol.tokens import Mixed, Pairs, Tokenize
from expertd.server.api.core.exceptions import GenerationFailed, InputTooLong
from expertd.server.api.core.inference import MOST_CHARS, USUAL_CHARS, Inference
from expertd.server.api.core.replies.delivery import while_connected
from expertd.server.limits import text_chars
from expertd.server.monitoring.request_metrics import Meter

_CHARS_AT_ONCE = 1 << 18  # for the text helper, each of whose calls has a time limit
_VALUE_BYTES = 8  # of a vector: float32, in the engine and then here


@dataclass(frozen=True)
class Embedded:
    vectors: list[bytes]  # little-endian float32. With no pooling, an input's holds a row for each token.
    tokens: int


def floats(vector: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))


class VectorRun:
    """Whatever a client got wrong is raised before any input is queued."""

    def __init__(self, inference: Inference, meter: Meter, request: Request, *, ranks: bool) -> None:
        self._inference, self._meter, self._request = inference, meter, request
        inference.context_length()
        pooling, name = inference.engine.config.pooling, inference.model_name
        if ranks and not (pooling and pooling.kind == "rank"):
            raise BadInput(f"{name} does not rerank: serve a reranker, with --reranking.", "model")
        if not pooling:
            raise BadInput(f"{name} gives no embeddings: serve an embedder, with --embeddings.", "model")
        if not ranks and pooling.kind == "rank":
            raise BadInput(f"{name} is a reranker: use /v1/rerank, or serve an embedder.", "model")
        self.pooling: Pooling = pooling
        self._tokens, self._lengths = array("i"), list[int]()  # the inputs end to end, and each one's length

    async def embed(
        self, inputs: Sequence[Mixed], param: str, dimensions: int | None, normalize: int | None
    ) -> Embedded:
        if (dimensions or 0) > self.pooling.width:
            raise BadInput(f"dimensions must be at most this model's {self.pooling.width}.", "dimensions")
        self._inference.log_prompt(self._meter, inputs)
        for part in self._slices([text_chars(each) for each in inputs], param):
            self._extend(await self._inference.text.tokenize(Tokenize(inputs[part], param)), param)
        rows = len(self._tokens if self.pooling.kind == "none" else self._lengths)
        if self.pooling.kind == "none" and len(inputs) > 1:
            self._inference.limits.check_inputs(rows, "tokens, each with a vector", param)
        self._reserve(rows * (dimensions or self.pooling.width) * _VALUE_BYTES, param)
        norm = self._inference.defaults.embd_normalize if normalize is None else normalize
        return await self._run(dimensions, norm)

    async def rank(self, query: str, documents: Sequence[str], param: str) -> Embedded:
        """Each vector has one value, the document's score."""
        self._inference.log_prompt(self._meter, [query, *documents])
        parts = self._slices([len(query) + len(each) for each in documents], param)
        # Every document comes with the query. Those copies are counted first, so that a refusal is prompt.
        (frame,) = await self._inference.text.tokenize(Pairs(query, [""]))
        shared = min(len(frame), self.pooling.max_tokens)
        self._reserve(shared * len(documents) * PACKED_TOKEN_BYTES, param)
        for part in parts:
            self._extend(await self._inference.text.tokenize(Pairs(query, documents[part])), param, shared)
        return await self._run(None, -1)

    def _slices(self, sizes: list[int], param: str) -> list[slice]:
        """Of inputs with that many characters."""
        limits = self._inference.limits
        limits.check_inputs(len(sizes), f"items in {param}", param)
        slices, start, held = [], 0, 0
        for index, chars in enumerate(sizes):
            limits.check_chars(chars, param)
            if not limits.max_prompt_chars and chars > self.pooling.max_tokens * MOST_CHARS:
                raise InputTooLong(self.pooling, chars // USUAL_CHARS, f"{param}[{index}]", estimated=True)
            if (held := held + chars) >= _CHARS_AT_ONCE or index == len(sizes) - 1:
                slices.append(slice(start, index + 1))
                start, held = index + 1, 0
        return slices

    def _reserve(self, count: int, param: str) -> None:
        self._inference.admission.reserve(count, "split it", param)

    def _extend(self, more: list[list[int]], param: str, reserved: int = 0) -> None:
        """That many tokens of each input are `reserved` already."""
        for index, each in enumerate(more, len(self._lengths)):
            if not each:
                raise BadInput(f"{param}[{index}] is empty.", f"{param}[{index}]")
            if len(each) > self.pooling.max_tokens:
                raise InputTooLong(self.pooling, len(each), f"{param}[{index}]")
            self._tokens.fromlist(each)
            self._lengths.append(len(each))
        self._reserve(sum(len(each) - reserved for each in more) * PACKED_TOKEN_BYTES, param)

    async def _run(self, dimensions: int | None, normalize: int) -> Embedded:
        engine, prompt = self._inference.engine, self._tokens
        self._inference.admission.check_backlog()
        embed = Embed(tuple(self._lengths), dimensions, normalize)
        generation = engine.submit(Generate(prompt, 0, embed=embed, sender=self._meter.caller.key.sender()))
        try:
            vectors = await while_connected(self._request.receive, _vectors(generation))
        finally:
            generation.cancel()
        self._meter.embedded(len(prompt))
        return Embedded(vectors, len(prompt))


async def _vectors(generation: Generation) -> list[bytes]:
    while True:
        for event in await generation.receive():
            match event:
                case Vectors(vectors):
                    return vectors
                case Failed(message):
                    raise GenerationFailed(message)
                case Finished():
                    raise GenerationFailed("The server stopped before the reply was complete.")
