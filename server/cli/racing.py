"""From the flags of `expertd bench` to a race, and from its result to the terminal and a file."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from expertd.engine.models.files import resolve
from expertd.engine.protocol.errors import UserError
from expertd.server.bench.race import CONVERSATION, Race, parallel_replies
from expertd.server.bench.report import lines_of
from expertd.server.bench.results import FORMAT, RacePlan, Result, ServerRun, read_result
from expertd.server.bench.servers import OWN_SETTINGS, RunningServer, Server, own_server, parse_command
from expertd.server.bench.verdict import judge
from expertd.server.bench.workloads import Workload, read_conversations
from expertd.server.cli.admin_client import base_url
from expertd.server.cli.text import printable
from expertd.server.keys.key_file import read_key_file
from expertd.server.settings.access import api_keys
from expertd.server.settings.schema import Settings
from expertd.server.settings.sources import command_line, flagged, load_settings
from expertd.server.settings.spellings import flags_of
from expertd.server.state import API_KEY_FILE, identify

HEAD_BYTES = 256  # in which a saved result names its format
KEY_SETTINGS = {"api_key", "api_key_file", "config", "state_dir"}  # which are of use without MODEL too
SHARED_CARD = (
    "expertd: warning: the server at --url keeps its VRAM while the other runs. If they use the same card, "
    "time them in two runs, with --save and --compare."
)


def run_race(args: argparse.Namespace) -> int:
    settings, saved = load_settings(args), [read_result(path) for path in args.compare]
    plan = _plan(args, saved)
    if args.save:
        _check_writable(args.save)
    servers = _servers(args, settings, plan.workload)
    earlier = [_named(result.runs[0], path) for result, path in zip(saved, args.compare, strict=True)]
    if args.url and len(servers) == 2:
        print(SHARED_CARD, file=sys.stderr)

    race = Race(plan, args.rounds, args.start_seconds, args.model_name)
    race.characters_per_token = earlier[0].characters_per_token if earlier else None
    with _signals_as_exits():
        # The user's own command goes first: it is the one whose flags nothing has checked.
        runs = [*reversed([race.run(server) for server in reversed(servers)]), *earlier]

    result = Result(plan=plan, runs=runs, verdict=judge(*runs) if len(runs) == 2 else None)
    stored = result.model_dump_json(indent=2)
    print(stored if args.json else "\n".join(map(printable, lines_of(result))))
    if args.save:
        try:
            args.save.write_text(stored + "\n", "utf-8")
        except OSError as error:
            raise UserError(f"cannot write {args.save} ({error.strerror}): change --save") from None
    return 0


def _plan(args: argparse.Namespace, saved: Sequence[Result]) -> RacePlan:
    if args.streams and args.turns:
        raise UserError("--streams takes the place of a conversation: leave out --turns or --streams")
    if args.conversation and not args.turns:
        raise UserError("--conversation chooses from a file of turns: give --turns too")
    plan = saved[0].plan.model_copy() if saved else RacePlan(workload=CONVERSATION)
    if args.streams:
        plan.workload = parallel_replies(args.streams)
    elif args.turns:
        (plan.workload,) = read_conversations(
            args.turns, [args.conversation] * bool(args.conversation)
        ).values()
    plan.reply_tokens = args.reply_tokens or plan.reply_tokens
    plan.token_ids |= args.token_ids
    for result, path in zip(saved, args.compare, strict=True):
        if result.plan != plan:
            raise UserError(
                f"{path} timed other requests, so its times do not compare: leave out --turns, --streams, "
                "--reply-tokens and --token-ids, or run its race again with the same ones"
            )
    return plan


def _servers(args: argparse.Namespace, settings: Settings, workload: Workload) -> list[Server]:
    """The one that the verdict is about comes first."""
    # A model in a variable or a file gives way to two others, and to a running server, which may serve it.
    others = len(args.compare) + (args.url is not None) + (args.against is not None)
    is_named = bool(args.model_argument) or "model" in flagged(args)
    has_model = is_named or bool(settings.model and args.url is None and others < 2)
    if not 1 <= has_model + others <= 2:
        raise UserError("give one or two of MODEL, --url, --against and --compare: see expertd bench --help")
    if not has_model and (unused := sorted(flagged(args) - KEY_SETTINGS)):
        listed = ", ".join(flags_of(name)[0] for name in unused)
        raise UserError(
            f"only an expertd that the race starts can take {listed}: give MODEL, or leave that out"
        )

    key = next((each.secret for each in api_keys(settings)), None)
    servers: list[Server] = []
    if args.url is not None:
        url = base_url(args.url)
        servers.append(RunningServer(url, key or _made_key(settings, url)))
    servers += [] if args.against is None else [parse_command(args.against, key)]
    return [_own(args, settings, workload), *servers] if has_model else servers


def _made_key(settings: Settings, url: str) -> str | None:
    """The API key that a server on this machine made for itself. It goes to no other machine."""
    path = settings.state_dir / API_KEY_FILE
    is_local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
    return read_key_file(path)[0].secret if is_local and os.access(path, os.R_OK) else None


def _own(args: argparse.Namespace, settings: Settings, workload: Workload) -> Server:
    if settings.ctx_size and settings.ctx_size <= workload.context:
        raise UserError(
            f"the race needs a context of more than {workload.context:,} tokens, and it is "
            f"{settings.ctx_size:,}: raise -c, or give shorter --turns or fewer --streams"
        )
    flags = command_line(args, OWN_SETTINGS)
    if workload.streams > settings.parallel and "parallel" not in settings.sources:
        flags += ["--parallel", str(workload.streams)]
    # Here, so that a download shows its progress and is no part of the time to start.
    model = resolve(settings.model or "", file=settings.hf_file, offline=settings.offline)
    return own_server(settings, flags, identify(settings.state_dir, model).fingerprint)


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """An exception stops the running server on its way out. Under nohup, SIGHUP stays ignored."""
    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for each in numbers:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in numbers:
            signal.signal(each, signal.SIG_DFL)


def _named(run: ServerRun, path: Path) -> ServerRun:
    return run.model_copy(update={"name": f"{run.name} ({path})"})


def _check_writable(path: Path) -> None:
    """Before the race, and not minutes later."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"cannot write {path}: give --save a file in a folder that exists and is yours")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if f'"{FORMAT}"'.encode() not in file.read(HEAD_BYTES):
                raise UserError(f"--save would overwrite {path}, which is not a result: give another name")
