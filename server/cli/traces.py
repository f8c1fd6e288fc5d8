"""From what the user named, if anything, to the routing that a command reads."""

import argparse
import os
import shlex
import time
from contextlib import suppress
from pathlib import Path

from expertd.engine.models.files import resolve
from expertd.engine.protocol.errors import UserError
from expertd.server.cli.text import printable
from expertd.server.settings.schema import Settings
from expertd.server.settings.sources import load_settings
from expertd.server.state import identify
from expertd.tuning.routing_log.segment import list_segments

_HOW_TO_GET_ONE = (
    "A server writes one while it answers requests with experts in RAM behind a GPU, unless "
    "--routing-log-mib is 0. If yours keeps its state elsewhere, give its --state-dir or its --config."
)


def find_trace(args: argparse.Namespace) -> Path:
    """A log's folder, or a file for the readers to judge. It downloads nothing and takes no lock."""
    command = args.command
    if args.trace is None:
        settings = _settings(args)
        if settings.model:
            return _of_model(settings.model, settings, command)
        return _in_folder(settings.state_dir, command)
    path = Path(os.path.expanduser(args.trace))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112  (Path's raises where a folder may not be entered)
        return _in_folder(path, command)
    if _is_model(path):
        return _of_model(str(path), _settings(args).updated({"hf_file": None}, {}), command)
    return path


def _settings(args: argparse.Namespace) -> Settings:
    """Only these flags mean here what they mean to `serve`."""
    return load_settings(argparse.Namespace(state_dir=args.state_dir, config=args.config))


def _is_model(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    is_repo = len(path.parts) == 2 and not os.path.lexists(path.parts[0])
    return path.suffix.lower() == ".gguf" or (is_repo and path.suffix.lower() not in (".mct", ".routing"))


def _of_model(model: str, settings: Settings, command: str) -> Path:
    try:
        fingerprint = identify(
            settings.state_dir, resolve(model, file=settings.hf_file, offline=True)
        ).fingerprint
    except UserError as error:
        if "--offline" not in str(error):
            raise
        raise UserError(
            f"{model} is neither a path nor a downloaded model: check it against `expertd list`"
        ) from None
    # A second server of the same model has a folder with a suffix.
    if not (logs := _logs(settings.state_dir, f"{fingerprint}*/routing")):
        raise UserError(f"{settings.state_dir} holds no routing log of {model}. {_HOW_TO_GET_ONE}")
    return _only(logs, f"{model} has {len(logs)} routing logs. Name one of them:", command)


def _in_folder(folder: Path, command: str) -> Path:
    """A log's own folder, a model's folder in the state folder, or the state folder."""
    if list_segments(folder):
        return folder
    if not (logs := _logs(folder, "routing") or _logs(folder, "*/routing")):
        raise UserError(f"{folder} holds no routing log. {_HOW_TO_GET_ONE}")
    advice = f"Name the model, as in `expertd {command} model.gguf`, or one of the logs:"
    return _only(logs, f"{folder} holds {len(logs)} routing logs. {advice}", command)


def _logs(root: Path, pattern: str) -> dict[Path, float]:
    """With the time at which each was last written."""
    logs = {}
    with suppress(OSError):
        for folder in root.glob(pattern):
            with suppress(OSError, IndexError):
                logs[folder] = list_segments(folder)[-1].stat().st_mtime
    return logs


def _only(logs: dict[Path, float], if_several: str, command: str) -> Path:
    newest_first = sorted(logs, key=logs.__getitem__, reverse=True)
    if len(logs) == 1:
        return newest_first[0]
    lines = (
        f"  expertd {command} {printable(shlex.quote(str(folder)))}  "
        f"# last written {time.strftime('%Y-%m-%d %H:%M', time.localtime(logs[folder]))}"
        for folder in newest_first
    )
    raise UserError("\n".join([if_several, *lines]))
