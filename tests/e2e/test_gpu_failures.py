"""A GPU that fails says why, in `serve` and in `doctor`."""

import os
import re
import subprocess

import pytest

from bench.harness.servers import expertd, serve
from expertd.engine.system.paths import library_dir

OLD_DRIVER = "CUDA driver version is insufficient for CUDA runtime version"
FAILURES = {
    "init": (OLD_DRIVER, "upgrade the GPU's driver"),
    "start": ("CUDA-capable device(s) is/are busy or unavailable", "stop the program"),
    "kernel": ("no kernel image is available for execution on the device", "install expertd again"),
}


def run(*arguments, **env):
    command = expertd(*arguments)
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | env)


def assert_one_line(result, *parts):
    assert result.returncode == 1
    assert re.fullmatch(f"expertd: error: .*{'.*'.join(map(re.escape, parts))}.*\n", result.stderr)


def libraries_with_broken(backend, folder):
    """Our libraries, and a backend that needs one which is gone."""
    for library in library_dir().iterdir():
        if not library.name.startswith(f"libggml-{backend}"):
            (folder / library.name).symlink_to(library)
    gone, broken = folder / "libgone.so.12", folder / f"libggml-{backend}.so"
    empty = ["cc", "-shared", "-x", "c", os.devnull, "-x", "none"]
    subprocess.run([*empty, f"-Wl,-soname,{gone.name}", "-o", gone], check=True)
    subprocess.run([*empty, "-Wl,--no-as-needed", gone, "-o", broken], check=True)
    gone.unlink()
    return {"EXPERTD_LIB_DIR": str(folder)}


@pytest.mark.parametrize("stage", FAILURES)
@pytest.mark.parametrize("command", ["serve", "doctor"])
def test_a_gpu_that_fails_ends_the_command_with_its_reason_in_one_line(synthetic, command, stage):
    reason, fix = FAILURES[stage]
    rest = (synthetic("tiny"), "--port", 0) if command == "serve" else ()
    result = run(command, *rest, "--device", "emulated", EXPERTD_EMULATED_FAIL=f"{stage}:{reason}")
    assert_one_line(result, reason, fix)


@pytest.mark.parametrize("fault", ["driver", "library"])
def test_a_backend_that_does_not_start_is_explained_wherever_it_is_missed(synthetic, tmp_path, fault):
    if fault == "driver":
        reason = OLD_DRIVER
        emulator = str(library_dir() / "libggml-emulated.so")
        env = {"GGML_BACKEND_PATH": emulator, "EXPERTD_EMULATED_FAIL": f"init:{reason}"}
    else:
        reason = "libggml-cuda.so does not load: libgone.so.12: cannot open shared object file"
        env = libraries_with_broken("cuda", tmp_path)
    assert_one_line(run("doctor", **env), reason)
    assert_one_line(run("serve", synthetic("tiny"), "--port", 0, "--device", "CUDA0", **env), reason)
    with serve(synthetic("tiny"), "--device", "auto", env=env) as server:
        assert re.search(f"WARNING.*THE GPU IS NOT USED.*{reason}", server.log())
    with serve(synthetic("tiny"), "--device", "cpu", env=env) as server:
        assert reason not in server.log()


def test_a_cpu_backend_that_does_not_load_gives_the_loaders_error(tmp_path):
    assert_one_line(run("doctor", **libraries_with_broken("cpu", tmp_path)), "libgone.so.12: cannot open")


def test_doctor_tells_of_a_driver_that_refuses_to_pin():
    result = run("doctor", "--device", "emulated", EXPERTD_EMULATED_PINNED_MIB="0")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Emulated0 refuses to pin" in result.stdout
    assert "pinned: " not in result.stdout


def test_an_abort_with_pinned_experts_names_the_flag_that_pins_none(synthetic):
    # The scratch memory fits an empty card, but not beside the speed test that follows the load.
    flags = ("--device", "emulated", "--emulated-vram-mib", 100, "-cmoe", "-c", 256, "-ub", 64)
    result = run("serve", synthetic("tiny"), "--port", 0, *flags, EXPERTD_EMULATED_SCRATCH_MIB="90")
    assert_one_line(result, "llama.cpp aborted", "out of memory", "--no-host")
