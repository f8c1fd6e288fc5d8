import json
import subprocess
import sys

import pytest

from expertd.engine.protocol.errors import UserError
from expertd.engine.system import cards, install

VERSION = "0.1.0+20270101000000.gabcdef12"
PIP = f"{sys.executable} -m pip"
WHEEL = {"url": "file:///my%20wheels/expertd.whl", "archive_info": {}}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Writes an installer's records, ahead of the real ones."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("EXPERTD_LIB_DIR", raising=False)

    def write(name="expertd", version=VERSION, platform="manylinux_2_35", installer="pip", origin=WHEEL):
        files = {
            "METADATA": f"Name: {name}\nVersion: {version}",
            "WHEEL": f"Tag: py3-none-{platform}_x86_64",
            "INSTALLER": f"{installer}\n",
            "direct_url.json": json.dumps(origin),
        }
        (folder := tmp_path / f"{name.replace('-', '_')}-0.dist-info").mkdir(exist_ok=True)
        for file, text in files.items():
            (folder / file).write_text(text)

    return write


def touch(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("driver", "backends", "fix"),
    [
        ("dev/nvidiactl", [], f"expertd-cuda=={VERSION}"),
        ("usr/lib/wsl/lib/libcuda.so", ["cuda"], "Check that the driver"),
        ("dev/kfd", ["cuda"], f"expertd-vulkan=={VERSION}"),
        ("dev/kfd", ["hip"], "Check that the driver"),
    ],
)
def test_a_gpu_that_is_not_used_gets_its_fix(installed, tmp_path, driver, backends, fix):
    installed()
    assert install.unused_gpu(backends, tmp_path) is None
    touch(tmp_path / driver)
    assert fix in install.unused_gpu(backends, tmp_path)


@pytest.mark.parametrize(("address", "maker"), [("0000:00:02.0", None), ("0000:03:00.0", "Intel")])
def test_intels_cards_count_and_the_gpus_in_its_processors_do_not(tmp_path, address, maker):
    touch(tmp_path / address / "vendor", "0x8086\n")
    (node := tmp_path / "sys/class/drm/renderD128").mkdir(parents=True)
    (node / "device").symlink_to(tmp_path / address)
    assert cards.maker(tmp_path) == maker


def test_the_command_for_a_backend_repeats_the_way_that_expertd_came(installed):
    wheel = f"--find-links '/my wheels' expertd-cuda=={VERSION}"
    again = f"EXPERTD_BACKEND=cuda {PIP} install --force-reinstall --no-deps --no-cache-dir"
    checkout = {"url": "file:///src", "dir_info": {"editable": True}}
    git = {"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    for records, command in [
        ({}, f"{PIP} install {wheel}"),
        ({"installer": "uv"}, f"uv pip install --python {sys.executable} {wheel}"),
        ({"platform": "linux", "origin": checkout}, f"{again} --editable /src"),
        ({"platform": "linux", "origin": git}, f"{again} git+file:///src@abc"),
    ]:
        installed(**records)
        assert install.command_for("cuda") == command


def test_a_backend_wheel_of_another_version_is_refused(installed, tmp_path):
    installed()
    touch(tmp_path / "expertd/lib/libggml-vulkan.so")
    installed("expertd-vulkan")
    install.check_backend_wheels()
    installed("expertd-vulkan", "0.1.0+old")
    with pytest.raises(UserError, match=r"expertd-vulkan is version 0.1.0\+old, but .* expertd-vulkan=="):
        install.check_backend_wheels()
    installed(platform="linux")
    with pytest.raises(UserError, match="uninstall expertd-vulkan && EXPERTD_BACKEND=vulkan"):
        install.check_backend_wheels()


def test_the_drivers_version_and_its_cards_are_read_from_its_library(tmp_path):
    source = """
        int cuInit(int flags) { return 0; }
        int cuDriverGetVersion(int * version) { *version = 12040; return 0; }
        int cuDeviceGetCount(int * count) { *count = 2; return 0; }
        int cuDeviceGetAttribute(int * value, int which, int card) {
            *value = which == 75 ? 8 - 2 * card : which == 76 ? 9 - 8 * card : -1;
            return 0;
        }
    """
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    code = f"exec(open({cards.__file__!r}).read()); print(driver_cuda(), compute_capabilities())"
    output = subprocess.check_output([sys.executable, "-c", code], env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert output == b"(12, 4) [(8, 9), (6, 1)]\n"
