import tomllib
from pathlib import Path

import pytest

from bench import measured
from bench.machines import MACHINES, find_machine

RELEASED_NUMBERS = (
    *("vram_mib", "ram_mib", "vram_gibs", "device_gflops", "copy_us", "allocate_gibs", "pin_gibs"),
    *("link_gibs", "pageable_gibs", "cpu_gibs", "cpu_gflops", "launch_us", "node_us", "cpu_split_us"),
    *("cpu_node_us", "ram_gibs"),
)


def machine_file(folder, numbers):
    (path := folder / "machine.toml").write_text(
        "[mine]\n" + "".join(f"{a} = {b}\n" for a, b in numbers.items())
    )
    return str(path)


@pytest.mark.parametrize("numbers", [dict.fromkeys(RELEASED_NUMBERS, 1), *MACHINES.values()])
def test_a_file_may_have_a_released_or_a_named_machines_numbers(tmp_path, numbers):
    assert find_machine(machine_file(tmp_path, numbers)) == numbers


def test_expertd_is_compared_with_the_run_that_was_fastest_on_the_card():
    runs = tomllib.loads(Path(measured.__file__).with_suffix(".toml").read_text())["runs"]
    # A simulation in which each run takes longer than the next.
    results = [(measured.MeasuredRun(**run), {"total": 10 - at}) for at, run in enumerate(runs)]
    assert {run.machine for run, _ in results} <= MACHINES.keys()
    assert next(measured.speedups(results)) == ("12 GB", pytest.approx(82.0 / 65.4), 9 / 10)
