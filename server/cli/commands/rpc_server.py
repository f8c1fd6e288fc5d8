"""Lend this machine's GPUs to another's `expertd serve --rpc`. It has no authentication or encryption."""

import argparse
import os
import socket

from expertd.engine.protocol.errors import UserError
from expertd.engine.system import install
from expertd.engine.system.paths import library_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-H", "--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("-p", "--port", type=int, default=50052, help="the port to listen on")
    parser.add_argument("-d", "--device", help="ggml's device names with commas; by default every GPU")
    parser.add_argument("-t", "--threads", type=int, help="threads, where the device is the CPU")
    parser.add_argument("-c", "--cache", action="store_true", help="keep large tensors on disk for next time")


def run(args: argparse.Namespace) -> int:
    program = library_dir().resolve() / "ggml-rpc-server"
    host = _free_address(args.host, args.port)
    install.check_backend_wheels()
    device = args.device
    if not device and len(install.gpu_backends()) > 1:  # or a card is offered once for each that sees it
        device = install.default_gpus() or None
    options = {"--host": host, "--port": args.port, "--device": device, "--threads": args.threads}
    words = [str(word) for option in options.items() if option[1] is not None for word in option]
    try:
        os.chdir(program.parent)  # ggml would also load backends from the working folder
        os.execv(program, [str(program), *words, *["--cache"] * args.cache])
    except OSError as error:
        raise UserError(f"cannot run {program} ({error.strerror}): install expertd again") from None


def _free_address(host: str, port: int) -> str:
    """llama.cpp's server takes only an IPv4 number, and exits with 0 when it cannot listen."""
    try:
        with socket.create_server((host, port)) as probe:
            return str(probe.getsockname()[0])
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(
            f"cannot listen on {host}:{port} ({error}): choose another --host or --port"
        ) from None
