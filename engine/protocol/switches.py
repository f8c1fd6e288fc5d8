"""The speed work that --disable turns off. None of it changes what a model computes.

A switch belongs here only if turning it off can show something on a card.
"""

from typing import Literal

Feature = Literal[
    "bias-copies",  # the experts' biases and scales have a copy on each side of the link
    "file-pinning",  # the driver pins the mapped file itself, so that the experts need no copy
    "pipeline",  # a large batch uploads the next layer's experts while this layer computes
    "staging",  # pageable experts go through a pinned ring, from threads of their own
    "kv-gathering",  # attention that takes no list of cells still leaves out idle conversations
    "shared-slots",  # a looped model's passes share an expert's slot
    "split-batches",  # the CPU and the link share the misses of a prompt's batch
    "divided-misses",  # the CPU and the link each take a part of one miss
    "early-shared-expert",  # the device computes a shared expert while the CPU has its misses
    "side-uploads",  # a batch's last matrices are uploaded while its first are multiplied
    "background-admission",  # the CPU computes a miss, and a thread uploads it for later
    "window-slices",  # a long chunk attends to a sliding window in slices
]
