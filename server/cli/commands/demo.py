"""Serve the starter model behind a small cache: on the GPU, or else on the emulated one."""

import argparse
import logging

from expertd.engine.system.install import default_gpus
from expertd.server.cli.commands.serve import add_arguments as add_serve_arguments
from expertd.server.settings.sources import configure

log = logging.getLogger(__name__)

CACHE_MIB = 256  # about a third of the starter model's experts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from expertd.engine.models.files import STARTER
    from expertd.server.listener import serve

    settings = configure(args, model=STARTER, ctx_size=8192)
    if "moe_cache_mib" not in settings.model_fields_set:
        small = {"moe_cache_mib": CACHE_MIB, "moe_cache_flexible": True}
        settings = settings.updated(small, {"moe_cache_mib": "the demo's default"})
    if settings.device == "auto" and not settings.rpc and not default_gpus():
        log.info("No GPU found: the demo runs on the emulated one, whose speed says nothing of a real one.")
        settings = settings.model_copy(update={"device": "emulated"})
    return serve(settings, lambda: settings)
