"""Checks expertd on a machine with a GPU and no network. With no stage named, it runs `install` to `rest`.

  pack       beforehand, with a network: write the wheels to carry, and the source or the built libraries
  install    install expertd from the pack
  model      generate a few layers of a real model's shape, unless --model gives one
  agree      check log-probabilities and counters, into agreement.md
  peer       build llama-server, unless the pack has it
  race       race llama-server at a capped VRAM size, on a model that replays a trace, into race.md
  busy       time both servers' decode beside busy processes, into busy.md
  live       check live changes, a tuning job, a crash and sleep, with their way back, into live_check.md
  start      time a start and a wake with the mapped file pinned, and with each kind of copy, into start.md
  doctor     run a kernel, and time the link and the RAM, into doctor.txt
  lengths    check prompts of each size while memory moves, into lengths.md
  switches   turn each part of the speed work off in turn, for agreement and speed, into switches.md
  calibrate  measure the machine, and the timing mode's error on it, into calibrate.md
  rest       time a warm start and drafts, into warm_start.md and drafts.md
  sweep      only if named: search for llama-server's best flags, and race those, into sweep.md

It ends within --minutes. Time is kept for agree, race, busy and live, and the others get what is left.
summary.md gets a row as each stage ends. A compile is off the clock, and goes on where it was interrupted.
"""

import argparse
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.gpu import prebuilt
from bench.gpu.budget import RESERVED, Budget, record
from bench.harness import offline
from bench.harness.offline import BUILDS, CACHE, ROOT, run

STAGES = (
    *("install", "model", "agree", "peer", "race", "busy", "live"),
    *("start", "doctor", "lengths", "switches", "calibrate", "rest"),
)
ONLY_IF_NAMED = ("pack", "sweep")
NEEDED_BY_ALL = ("install", "model")
# The stages that take options, and the module that gets them.
MODULES = {
    "agree": "agreement",
    "race": "gpu.routed_race",
    "busy": "busy",
    "live": "gpu.live_check",
    "start": "start",
    "lengths": "lengths",
    "switches": "switches",
    "calibrate": "calibrate",
    "sweep": "agent_turns",
}
MINUTES = 10
LAYERS = 4  # of the generated model: every check starts several servers, and each pins its experts
ROUTING = "routing.mct"  # in the pack
PASSED, FAILED, CUT_SHORT, NO_TIME = "passed", "**failed**", "cut short", "no time left"


class Stages:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self.deadline = args, math.inf
        self._python: Path = args.installed or args.work / "venv" / "bin" / "python"
        self._shape = args.shape or ("tiny" if args.device == "emulated" else "qwen3-30b-a3b")
        self._model: Path = args.model or args.work / f"synthetic-{self._shape}-{args.layers}.gguf"
        # The build finds the environment's ninja there.
        os.environ["PATH"] = f"{self._python.parent}{os.pathsep}{os.environ['PATH']}"

    @property
    def compiles(self) -> bool:
        return bool(self._args.installed) or not prebuilt.is_in(self._args.pack)

    def pack(self) -> None:
        args = self._args
        args.pack.mkdir(parents=True, exist_ok=True)
        if args.routing and args.routing != args.pack / ROUTING:
            shutil.copyfile(args.routing, args.pack / ROUTING)
        if args.prebuild:
            prebuilt.write_pack(args.pack, args.python_version, args.prebuild, args.cpu)
        else:
            offline.write_pack(args.pack, args.python_version)

    def install(self) -> None:
        if not self._args.installed:
            (offline if self.compiles else prebuilt).install(self._args.pack, self._args.work)

    def model(self) -> None:
        if not self._args.model and not self._model.exists():
            partial, python = self._model.with_suffix(".partial"), made(self._python, "install")
            run(python, "-m", "bench.synthetic", self._shape, partial, "--layers", self._args.layers)
            partial.replace(self._model)

    def agree(self) -> None:
        self._check("agree")

    def peer(self) -> None:
        """For the CPU alone: it loads our build of the GPU's backend, whose code no patch touches."""
        if self.compiles and not self._args.no_peer:
            sdist = [] if self._args.installed else ["--sdist", self._args.work / offline.SOURCE]
            run(made(self._python, "install"), offline.BUILD, "--backend=cpu", "--peer", "--server", *sdist)

    def race(self) -> None:
        args = self._args
        options = ["--save", args.out / "race.json", *self._peer_flags()]
        if args.model:
            options += ["--model", args.model]
        elif args.shape or args.device == "emulated":
            options += ["--shape", self._shape]
        # The pack's trace is for the card's model, and not for the tiny one of a rehearsal.
        routing = args.routing or args.pack / ROUTING
        if args.routing or (routing.exists() and self._shape != "tiny"):
            options += ["--routing", routing]
        self._record("race.md", "bench.gpu.routed_race", *options, *shlex.split(args.race))

    def busy(self) -> None:
        self._check("busy", *self._peer_flags())

    def live(self) -> None:
        self._check("live")

    def start(self) -> None:
        self._check("start")

    def doctor(self) -> None:
        self._record("doctor.txt", "expertd.server doctor", self._made_model(), "-cmoe")

    def lengths(self) -> None:
        self._check("lengths")

    def switches(self) -> None:
        self._check("switches")

    def calibrate(self) -> None:
        self._check("calibrate")

    def rest(self) -> None:
        self._record("warm_start.md", "bench.warm_start", self._made_model(), "--prompts", 2)
        self._record("drafts.md", "bench.drafts", self._made_model(), "--no-targets")

    def sweep(self) -> None:
        options = shlex.split(self._args.sweep) or ["--streams", 1, "--context", 8192]
        self._record(
            "sweep.md", "bench.agent_turns", "--model", self._made_model(), *self._peer_flags(), *options
        )

    def _peer_flags(self) -> list[object]:
        if self._args.no_peer:
            return ["--no-peer"]
        if self.compiles:
            return ["--peer", made(BUILDS / "peer-cpu" / "build" / "bin" / "llama-server", "peer")]
        return ["--peer", made(self._args.work / prebuilt.PEER, "install")]

    def _made_model(self) -> Path:
        made(self._python, "install")
        return made(self._model, "model")

    def _check(self, stage: str, *options: object) -> None:
        name, given = MODULES[stage], shlex.split(getattr(self._args, stage))
        self._record(f"{name.removeprefix('gpu.')}.md", f"bench.{name}", self._made_model(), *options, *given)

    def _record(self, file: str, module: str, *options: object) -> None:
        command = [made(self._python, "install"), "-u", "-m", *module.split(), "--device", self._args.device]
        # A stage that is stopped cannot remove its own files, and the race's model fills a disk.
        with tempfile.TemporaryDirectory(dir=self._args.work) as folder:
            env = os.environ | {"TMPDIR": folder} | ({} if self.compiles else prebuilt.cuda_path())
            record([*command, *options], self._args.out / file, self.deadline, env)


def made(path: Path, stage: str) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}: run the {stage} stage first.")
    return path


def parse() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(
        "bench/gpu-check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE")
    add("--minutes", type=float, help=f"0 for no limit; by default {MINUTES}, or none if stages are named")
    add("--device", default="auto", help="as for expertd serve; emulated needs no card")
    add("--model", type=path, help="a GGUF file of a MoE model, in place of the generated ones")
    add("--shape", help="of the generated models: by default qwen3-30b-a3b, and gpt-oss-120b for the race")
    add("--layers", type=int, default=LAYERS, help="of the generated model that the checks use")
    add("--routing", type=path, metavar="TRACE", help="an MCT1 file for the race's model; pack carries it")
    add("--out", type=path, default=ROOT / "dist" / "gpu-results", help="the reports' folder")
    add("--pack", type=path, default=ROOT / "dist" / "gpu-pack", help="the folder to carry")
    add("--work", type=path, default=CACHE / "gpu-check", help="for the environment, source and models")
    add("--installed", type=path, metavar="PYTHON", help="use this Python's expertd, and no pack")
    add("--no-peer", action="store_true", help="leave llama-server out")
    add = parser.add_argument_group("for pack").add_argument
    add("--python-version", default=offline.PYTHON_VERSION, help="the target machine's")
    add("--prebuild", metavar="TARGET", help="build the libraries now: for a card such as sm_90, or for cpu")
    add("--cpu", choices=("avx2", "native", "all"), default="avx2", help="the processors that they are for")
    add = parser.add_argument_group("for one stage, as in --agree='--tolerance 0.5'").add_argument
    for stage, module in MODULES.items():
        add(f"--{stage}", default="", metavar="OPTIONS", help=f"for bench.{module}")
    args = parser.parse_intermixed_args()
    if unknown := set(args.stages) - {*STAGES, *ONLY_IF_NAMED}:
        parser.error(f"there is no stage {unknown.pop()}: choose from {', '.join(STAGES + ONLY_IF_NAMED)}")
    if args.model and not args.model.is_file():
        parser.error(f"there is no file {args.model}: give --model a GGUF file")
    if args.routing and not args.routing.is_file():
        parser.error(f"there is no file {args.routing}: give --routing an MCT1 file")
    if args.prebuild and not re.fullmatch(r"cpu|sm_\d+[af]?", args.prebuild):
        parser.error("give --prebuild a CUDA architecture such as sm_90, or cpu for the emulated GPU alone")
    if args.minutes is None:
        args.minutes = 0 if args.stages else MINUTES
    if not args.minutes >= 0 or args.layers < 1:
        parser.error("give --minutes a number from 0 up, and --layers one from 1 up")
    args.stages = args.stages or STAGES
    return args


def run_stage(stages: Stages, name: str) -> str:
    if name not in NEEDED_BY_ALL and time.monotonic() > stages.deadline:
        return NO_TIME
    print(f"== {name}", file=sys.stderr, flush=True)
    try:
        getattr(stages, name)()
    except FileNotFoundError as error:
        print(error, file=sys.stderr)
        return FAILED
    except subprocess.CalledProcessError:
        return FAILED
    except subprocess.TimeoutExpired:
        return CUT_SHORT
    return PASSED


def main() -> None:
    args, began = parse(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the stage's servers end too
    stages, budget, results = Stages(args), Budget(args.minutes * 60 or math.inf), {}
    for folder in (args.out, args.work):
        folder.mkdir(parents=True, exist_ok=True)
    with (args.out / "summary.md").open("a", buffering=1) as summary:
        print("\n| Stage | Seconds | Result |\n|---|--:|---|", file=summary)
        for index, name in enumerate(args.stages):
            started, stages.deadline = time.monotonic(), budget.deadline(args.stages[index + 1 :])
            if off_the_clock := name == "pack" or (stages.compiles and name in ("install", "peer")):
                stages.deadline = math.inf
            results[name] = run_stage(stages, name)
            seconds = time.monotonic() - started
            budget.extend(seconds * off_the_clock)
            print(f"| {name} | {seconds:.0f} | {results[name]} |", file=summary)
            if results[name] == FAILED and name in NEEDED_BY_ALL:  # otherwise it goes on: a GPU is scarce
                break
        minutes, cores = (time.monotonic() - began) / 60, len(os.sched_getaffinity(0))
        print(f"\n{minutes:.1f} minutes on {cores} cores.", file=summary)

    if late := [name for name, result in results.items() if result in (CUT_SHORT, NO_TIME)]:
        print(f"Out of time: {', '.join(late)}. Name them to run them with no limit.", file=sys.stderr)
    if failed := [name for name, result in results.items() if result == FAILED]:
        sys.exit(f"Failed: {', '.join(failed)}. The cause is in the lines above.")
    sys.exit(any(name in RESERVED for name in late))


if __name__ == "__main__":
    main()
