"""List the downloaded models, their sizes, and whether each fits this machine."""

import argparse
import json
import sys

from expertd.server.cli.text import printable, readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", "-dev", default="auto", help="the GPUs to count, as for serve")
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def run(args: argparse.Namespace) -> int:
    from expertd.engine.models.catalog import cached_models
    from expertd.engine.tools.capacity import find_capacity

    models = cached_models(lambda error: print(f"Left out of the list: {printable(error)}", file=sys.stderr))
    capacity = find_capacity("cpu" if args.device == "none" else args.device)
    if args.json:
        entries = [vars(model) | {"fits": not capacity.shortfall(model.total_size)} for model in models]
        print(json.dumps(entries, default=str))
    elif not models:
        print("There are no models yet: `expertd pull owner/name` downloads one.")
    else:
        rows = [
            (printable(each.name), readable_size(each.total_size), capacity.verdict(each.total_size))
            for each in models
        ]
        width = max(len(row[0]) for row in rows)
        for name, size, verdict in [("MODEL", "SIZE", "FITS"), *rows]:
            print(f"{name:<{width}}  {size:>9}  {verdict}")
    return 0
