"""The text helper process. Calls run on threads: the work is in C++, so a slow one holds up no other."""

import logging
import os
import resource
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from expertd.engine.llama.bridge import NativeError
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.text import (
    BadInput,
    Chat,
    CheckImage,
    Close,
    Forget,
    Keep,
    Open,
    Pieces,
    Prepare,
    Prompt,
    Raw,
    Read,
)
from expertd.engine.protocol.tokens import Infill, Pairs, Tokenize
from expertd.engine.system.parent import Parent
from expertd.engine.text.inputs import InputEncoder
from expertd.engine.text.prompts import Prompter
from expertd.engine.text.reader import Reader

_log = logging.getLogger("expertd.engine.text.process")

_THREADS = 16  # more than the front end prepares at once, so that some are always free to read replies
_MEMORY_LIMIT = 4 << 30  # a template that grows without end fails here, before it evicts the model


@dataclass
class _Kept:
    """Listed before a thread fills it, so that a `Forget` that overtakes the thread leaves nothing."""

    render_request: str | None = None


def _as_answer(error: Exception) -> Exception:
    """A refusal that began as a lack of memory says nothing about the request."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, MemoryError) or (isinstance(cause, NativeError) and "bad_alloc" in str(cause)):
            return MemoryError()
        cause = cause.__context__
    if isinstance(error, BadInput | RecursionError):
        return error
    _log.error("The text helper hit a fault of its own", exc_info=error)
    return RuntimeError(f"The text helper failed with {type(error).__name__}.")


def serve(parent: Parent) -> None:
    call, load = parent.receive()
    try:
        prompter = Prompter(load.path, load.chat_template, load.override_kv, load.vision)
    except UserError as error:
        parent.send((call, error))
        return
    parent.send((call, prompter.info))

    sending = threading.Lock()

    def answer(call: int, work: Callable[[], object]) -> None:
        try:
            result = work()
        except Exception as error:
            result = _as_answer(error)
        try:
            with sending:
                parent.send((call, result))
        except MemoryError:
            os._exit(1)  # silence would look like a hang, and the request would be blamed

    def prepare(chat: Chat, kept: _Kept) -> Prompt:
        prompt = prompter.prepare(chat)
        kept.render_request = prompt.render_request
        return prompt

    encoder = InputEncoder(prompter.vocabulary)
    pool = ThreadPoolExecutor(_THREADS)
    conversations: dict[int, _Kept] = {}
    readers: dict[int, Reader] = {}
    while True:
        call, message = parent.receive()
        match message:
            case Chat() | Raw():
                pool.submit(answer, call, partial(prompter.prepare, message))
            case Prepare(conversation, chat):
                conversations[conversation] = _Kept()
                pool.submit(answer, call, partial(prepare, chat, conversations[conversation]))
            case Keep(conversation, render_request):
                conversations[conversation] = _Kept(render_request)
            case Forget(conversation):
                conversations.pop(conversation, None)  # its `Prepare` may have been too deep to send
            case Tokenize() | Pairs():
                pool.submit(answer, call, partial(encoder.encode, message))
            case CheckImage() if prompter.images:
                pool.submit(answer, call, partial(prompter.images.check, message))
            case Infill():
                pool.submit(answer, call, partial(encoder.infill, message))
            case Pieces(tokens):
                pool.submit(answer, call, partial(prompter.vocabulary.pieces, tokens))
            case Open(reply, render_request, stop, conversation, shows_control):
                if conversation is not None:
                    render_request = conversations[conversation].render_request
                readers[reply] = Reader(prompter, render_request, stop, shows_control)
            case Read(reply, tokens, final, parse):
                pool.submit(answer, call, partial(readers[reply].read, tokens, final, parse))
            case Close(reply):
                del readers[reply]


if __name__ == "__main__":
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    with suppress(EOFError, ConnectionError):
        serve(Parent())
