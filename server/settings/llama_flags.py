"""llama-server's flags that are not settings here, so that a command line can carry over."""

import argparse
import logging
from importlib import metadata
from typing import Any

log = logging.getLogger(__name__)

# They ask for what expertd always does, or tune a part that it does not have.
HARMLESS = """
    --jinja --warmup --no-warmup -cb --cont-batching -kvu --kv-unified --mmap
    --no-context-shift --props --perf --no-perf
    --log-prefix --log-timestamps --cache-idle-slots --no-cors-credentials -no-ag --no-agent
    --no-ui-mcp-proxy --no-webui-mcp-proxy --no-skip-chat-parsing
""".split()  # noqa: SIM905
HARMLESS_WITH_VALUE = """
    -fit --fit -fitc --fit-ctx --threads-http --cache-reuse -dt --defrag-thold -to --timeout --poll --prio
    -sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints -lv --verbosity --log-colors
    --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-simple-size-m --spec-ngram-map-k-size-m
    --spec-ngram-map-k4v-size-m --spec-ngram-size-m --spec-draft-p-split --draft-p-split --log-verbosity
    --models-memory-margin
""".split()  # noqa: SIM905


class _Ignore(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.ignored = [*namespace.ignored, option_string]


def add(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS}
    parser.add_argument(*HARMLESS, action=_Ignore, nargs=0, dest="ignored", default=[], **hidden)
    parser.add_argument(*HARMLESS_WITH_VALUE, action=_Ignore, nargs="?", dest="ignored", default=[], **hidden)
    parser.add_argument("--usage", action="help", **hidden)
    parser.add_argument("--version", action="version", version=metadata.version("expertd"), **hidden)
    parser.add_argument("--no-mmap", action="store_true", **hidden)
    parser.add_argument("--mlock", action="store_true", **hidden)
    parser.add_argument("--direct-io", "-dio", action="store_true", **hidden)


def translate(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that the older spellings stand for."""
    given = vars(args)
    if given.get("direct_io"):
        return {"load_mode": "dio"}
    if given.get("mlock"):
        return {"load_mode": "mlock" if given.get("no_mmap") else "mmap+mlock"}
    return {"load_mode": "none"} if given.get("no_mmap") else {}


def log_ignored(args: argparse.Namespace) -> None:
    if ignored := " ".join(dict.fromkeys(args.ignored)):
        log.info("These llama-server flags are not needed here, and change nothing: %s", ignored)
