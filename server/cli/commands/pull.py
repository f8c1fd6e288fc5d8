"""Download or update MODEL, and the projector, head or draft that `serve` would use with the same flags."""

import argparse

from expertd.engine.protocol.errors import UserError
from expertd.server.cli.text import printable, readable_size
from expertd.server.settings.flags import add_flags
from expertd.server.settings.sources import configure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from expertd.engine.models.files import resolve
    from expertd.server.engine_config import engine_config

    settings = configure(args)
    if not settings.model:
        raise UserError("no model was named: run `expertd pull owner/name[:quant]`")
    model = resolve(settings.model, file=settings.hf_file, offline=settings.offline, update=True)
    config = engine_config(settings, model.paths, update=True)
    projector = (config.vision.path,) if config.vision else ()
    for path in (*config.paths, *projector, *(config.drafts.paths if config.drafts else ())):
        print(f"{readable_size(path.stat().st_size):>9}  {printable(path)}")
    return 0
