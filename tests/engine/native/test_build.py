"""What a build chooses, and what it calls itself. bench/installs.py carries installs out."""

import subprocess

import pytest
from packaging.version import Version

from expertd.engine.native import build
from expertd.engine.native.version import version


@pytest.mark.parametrize(
    ("asked", "maker", "tools", "backend"),
    [
        ("auto", None, ["nvcc", "glslc"], "cpu"),
        ("auto", "NVIDIA", [], "cuda"),
        ("auto", "AMD", ["glslc", "hipcc"], "vulkan"),
        ("auto", "AMD", ["hipcc"], "hip"),
        ("auto", "Intel", ["glslc"], "vulkan"),
        ("cpu", "NVIDIA", ["nvcc"], "cpu"),
    ],
)
def test_a_machine_with_a_card_gets_the_cpu_alone_only_by_asking(asked, maker, tools, backend):
    assert build.choose_backend(asked, maker, tools.count) == backend


def test_a_build_that_could_not_use_the_card_stops_with_the_fix():
    with pytest.raises(SystemExit, match=r"apt install glslc.*EXPERTD_BACKEND=cpu"):
        build.choose_backend("auto", "AMD", [].count)
    build.check_fetched_cuda((13, 0), [(7, 5)])
    with pytest.raises(SystemExit, match=r"driver 580 or later.*ubuntu-drivers install"):
        build.check_fetched_cuda((12, 8), [(8, 9)])
    with pytest.raises(SystemExit, match=r"before the RTX 20 series.*CUDA 12"):
        build.check_fetched_cuda((13, 0), [(8, 9), (6, 1)])


def test_every_build_has_a_version_of_its_own_and_a_later_commit_a_higher_one(tmp_path, monkeypatch):
    def edit(text):
        (tmp_path / "pyproject.toml").write_text(text)
        return Version(version(tmp_path))

    def commit(date):
        monkeypatch.setenv("GIT_COMMITTER_DATE", date)
        git = "git -c user.name=a -c user.email=a@b -c commit.gpgsign=false"
        subprocess.run(f"git init -q; git add .; {git} commit -qm .", shell=True, cwd=tmp_path, check=True)
        return Version(version(tmp_path))

    unpacked = [edit("a"), edit("b")]
    commits = [commit("2027-01-09T23:00:00+0900"), edit("c"), commit("2027-01-09T15:00:00+0000")]
    assert commits == sorted(commits)
    assert len({each.local for each in unpacked + commits} - {None}) == 5
