"""Benchmarks and checks. The folders sort them for the reader, and each is `bench.NAME` wherever it lies."""

from pathlib import Path

_FOLDERS = (
    "harness",  # what the others and the tests share: servers, generated models, timing
    "gpu",  # checks of a backend, which bench/gpu-check and bench/vulkan-check run
    "turns",  # the race on agents' conversations, and the machines that it is simulated on
    "speed",  # what a step, a draft or a restart costs
    "tuner",  # the policy, placement and tuning jobs
    "stress",  # limits, fuzzing, soaking and installs
)
__path__ += [str(Path(__file__).parent / folder) for folder in _FOLDERS]
