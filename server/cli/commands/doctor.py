"""Show the build, the devices, the speeds of the link and the RAM, and how MODEL would be placed."""

import argparse
from functools import partial

from expertd.server.cli.commands.serve import add_arguments as add_serve_arguments
from expertd.server.settings.sources import configure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from expertd.engine.models.files import resolve
    from expertd.engine.tools import doctor
    from expertd.server.engine_config import engine_config
    from expertd.server.state import identify
    from expertd.tuning.jobs.saved import peek_saved

    settings = configure(args)
    if not settings.model:
        return doctor.run(engine_config(settings, ()))
    files = identify(
        settings.state_dir, resolve(settings.model, file=settings.hf_file, offline=settings.offline)
    )
    folder = settings.state_dir / files.fingerprint  # it is only read, and a server may hold its lock
    config = engine_config(settings, files.paths)
    return doctor.run(config, partial(peek_saved, folder, files.fingerprint))
