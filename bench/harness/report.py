"""The tables that the commands print."""

import sys
from collections.abc import Iterable
from typing import NoReturn


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_columns(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))


def print_check(*cells: object, met: bool) -> bool:
    print_row(*cells, "yes" if met else "**NO**")
    return met


def conclude(checks: Iterable[bool]) -> NoReturn:
    """Runs all the checks, even after one has failed."""
    failed = not all([*checks])
    print("\nFAILED." if failed else "\nPassed.")
    sys.exit(failed)


def print_checks(columns: Iterable[str], rows: Iterable[tuple[str, object, bool]]) -> NoReturn:
    print_columns(*columns)
    conclude(print_check(name, result, met=met) for name, result, met in rows)
