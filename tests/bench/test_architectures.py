"""Every MoE architecture of llama.cpp runs through the cache, and the manual says what each lacks."""

import re
import subprocess
import sys
import tarfile

import pytest

from bench.harness.servers import ROOT
from bench.models.architectures import ARCHITECTURES, NOT_RUN
from bench.synthetic import Shape
from engine.native import build
from expertd.engine.protocol.errors import UserError
from tests.engine.engines import running


def test_each_agrees_with_the_cpu_and_gets_what_the_manual_says():
    done = subprocess.run(
        [sys.executable, "-m", "bench.architectures"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert f"\n\n{done.stdout}\n" in (ROOT / "docs" / "models.md").read_text(), "run `make docs`"


def test_none_of_llama_cpps_is_left_out():
    with tarfile.open(build.fetch_sdist(), "r|gz") as archive:
        files = [
            archive.extractfile(member).read().decode()
            for member in archive
            if re.search(r"/llama.cpp/src/(models/.+\.(h|cpp)|llama-(arch|model).cpp)$", member.name)
        ]
    source = "\n".join(files)
    classes = set()
    for text in files:
        if re.search(r"tn\(LLM_TENSOR_FFN_DOWN_EXPS, *\"weight\"", text):
            classes.update(re.findall(r"(llama_model_\w+)::load_arch_tensors", text))
    classes |= {
        child for child, base in re.findall(r"struct (\w+) : public (\w+)", source) if base in classes
    }
    names = dict(re.findall(r'\{ (LLM_ARCH_\w+), +"(.+?)"', source))
    made_by = re.findall(r"case (LLM_ARCH_\w+):\s+return new (llama_model_\w+)", source)
    assert {names[arch] for arch, made in made_by if made in classes} == {*ARCHITECTURES, *NOT_RUN}


@pytest.mark.anyio
async def test_a_diffusion_model_is_refused(synthetic):
    with pytest.raises(UserError, match="writes by diffusion"):
        async with running(synthetic(Shape(arch="llada-moe"))):
            pass
