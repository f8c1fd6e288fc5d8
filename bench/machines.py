"""Prints the variables that make the emulated GPU play a named machine, for a shell to take in:

export $(python -m bench.machines 12gb-pinned) EXPERTD_EMULATED_ROUTING=TRACE.mct
"""

import argparse
import tomllib
from collections.abc import Mapping
from pathlib import Path

PREFIX = "EXPERTD_EMULATED_"
Numbers = Mapping[str, float]
# A machine without one of these has no such cost or limit. Files of earlier releases have only the first.
OPTIONAL = {"pinned_mib", "scratch_mib", "matmul_us", "cpu_matmul_us", "cpu_stall_us", "host_sort_us"}
OPTIONAL |= {"job_gibs", "job_us", "register_file_gibs", "register_gibs", "read_gibs"}


def read_machines(tables: Mapping[str, dict], known: Mapping[str, Numbers] = {}) -> dict[str, Numbers]:
    machines = dict(known)
    for name, table in tables.items():
        own = {key: value for key, value in table.items() if key != "like"}
        machines[name] = {**machines[table["like"]], **own} if "like" in table else own
    return machines


MACHINES = read_machines(tomllib.loads(Path(__file__).with_suffix(".toml").read_text()))


def find_machine(name: str) -> Numbers:
    """A named machine, or the last one in a file of the same form. For argparse."""
    if name in MACHINES:
        return MACHINES[name]
    try:
        machine = [*read_machines(tomllib.loads(Path(name).read_text("utf-8-sig")), MACHINES).values()][-1]
    except (OSError, ValueError, LookupError, AttributeError) as error:
        raise argparse.ArgumentTypeError(
            f"give {', '.join(MACHINES)} or a file like bench/machines.toml ({error})"
        ) from None
    if different := (machine.keys() ^ MACHINES["12gb-pinned"].keys()) - OPTIONAL:
        raise argparse.ArgumentTypeError(f"{name} lacks or misspells {', '.join(sorted(different))}")
    return machine


def variables(settings: Mapping[str, object]) -> dict[str, str]:
    return {PREFIX + key.upper(): str(value) for key, value in settings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("machine", type=find_machine, help=f"{', '.join(MACHINES)}, or a TOML file")
    for name, value in variables(parser.parse_args().machine).items():
        print(f"{name}={value}")


if __name__ == "__main__":
    main()
