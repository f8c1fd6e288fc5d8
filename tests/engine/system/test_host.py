import mmap

import pytest

from expertd.engine.protocol.config import GIB, MIB
from expertd.engine.system import host

CPUS = "sys/devices/system/cpu"


@pytest.fixture
def system(tmp_path):
    """A root folder with 60 GiB available, 4 cores of 2 threads, and the given files."""

    def write(files):
        siblings = {f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
        for name, text in {"proc/meminfo": f"MemAvailable: {60 << 20} kB", **siblings, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


def test_without_limits_the_whole_machine_counts(system):
    v2 = {"sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/cpu.max": "max 100000"}
    v1 = {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000}
    root = system({"proc/self/cgroup": "3:cpu:/\n0::/", **v1, **v2})
    assert host.available_ram(root) == 60 * GIB
    assert host.cores(root, set(range(8))) == 4
    assert host.cores(root, {0, 1, 4}) == 2


@pytest.mark.parametrize("limit", ["memory.max", "memory.high"])
def test_a_v2_limit_on_an_ancestor_holds_and_cached_files_count_as_free(system, limit):
    root = system(
        {
            "proc/self/cgroup": "0::/slice/unit",
            "sys/fs/cgroup/slice/unit/memory.max": "max",
            f"sys/fs/cgroup/slice/{limit}": 16 * GIB,
            "sys/fs/cgroup/slice/memory.current": 15 * GIB,
            "sys/fs/cgroup/slice/memory.stat": f"active_file {4 * GIB}\ninactive_file {9 * GIB}",
            "sys/fs/cgroup/slice/cpu.max": "250000 100000",
        }
    )
    assert host.available_ram(root) == 14 * GIB
    assert host.cores(root, set(range(8))) == 2


@pytest.mark.parametrize(("mapped_gib", "taken_gib"), [(9, 8), (1, 1)])
def test_a_file_that_a_driver_has_pinned_is_not_free(system, mapped_gib, taken_gib):
    files = {
        "proc/meminfo": f"MemAvailable: {60 << 20} kB\nMapped: {mapped_gib << 20} kB",
        "proc/vmstat": f"nr_foll_pin_acquired {8 * GIB // mmap.PAGESIZE + 5}\nnr_foll_pin_released 5",
    }
    assert host.available_ram(system(files)) == (60 - taken_gib) * GIB
    files = {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": 16 * GIB,
        "sys/fs/cgroup/memory.current": 10 * GIB,
        "sys/fs/cgroup/memory.stat": f"active_file {10 * GIB}\nfile_mapped {mapped_gib * GIB}",
    } | files
    assert host.available_ram(system(files)) == (16 - taken_gib) * GIB


def test_a_v1_container_sees_its_own_group_at_the_top(system):
    root = system(
        {
            "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        }
    )
    assert host.available_ram(root) == 7 * GIB
    assert host.cores(root, set(range(8))) == 1


@pytest.mark.parametrize(
    ("kernel", "vulkan", "limited"),
    [
        ("6.8.0-generic", False, False),
        ("6.8.0-generic", True, True),
        ("6.6.87.2-microsoft-standard-WSL2", False, True),
    ],
)
def test_vulkan_and_wsl2_pin_a_little_less_than_half_of_the_ram(system, kernel, vulkan, limited):
    root = system({"proc/meminfo": f"MemTotal: {100 << 20} kB", "proc/sys/kernel/osrelease": kernel})
    assert host.pin_limit(vulkan=vulkan, root=root) == (45 * GIB if limited else None)


def test_each_slice_of_the_l3_cache_counts_once(system):
    sizes = {f"{CPUS}/cpu{n}/cache/index3/size": "32768K" for n in range(8)}
    sharers = {f"{CPUS}/cpu{n}/cache/index3/shared_cpu_list": "0-3" if n < 4 else "4-7" for n in range(8)}
    assert host.last_level_cache(system(sizes | sharers)) == 64 * MIB
