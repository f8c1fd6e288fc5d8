"""Serve a model, or with no MODEL several, over the OpenAI API."""

import argparse

from expertd.engine.system.startup import importing
from expertd.server.settings.flags import add_flags
from expertd.server.settings.sources import configure, flagged, load_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.add_argument(
        "--list-devices",
        dest="run",
        action="store_const",
        const=_list_devices,
        help="List the GPUs and exit.",
    )


def run(args: argparse.Namespace) -> int:
    with importing():
        from expertd.server.listener import serve

    return serve(configure(args), lambda: load_settings(args), flagged(args))


def _list_devices(args: argparse.Namespace) -> int:
    from expertd.engine.tools import doctor

    settings = configure(args)
    doctor.list_devices(settings.device, settings.rpc, settings.emulation)
    return 0
