"""What might be faster still, and needs a restart."""

from collections.abc import Iterator
from dataclasses import replace

from expertd.engine.protocol.config import MIB, CacheSettings
from expertd.tuning.analysis.fit import Fit
from expertd.tuning.analysis.search import Estimate, Sample, price
from expertd.tuning.reports.report import AnalysisRequest

WORTH_A_RESTART = 0.05


def advise(question: AnalysisRequest, sample: Sample, fit: Fit, best: Estimate) -> Iterator[str]:
    layout = sample.layout
    room = max(question.room_mib or 0, question.max_size_mib) * MIB
    if room >= layout.host_bytes:
        yield (
            f"All the experts ({layout.host_bytes / MIB:.0f} MiB) fit on the device, and then no step waits "
            "for a lookup. Restart with `-ngl 999`, and without `--moe-cache-mib`, `-cmoe` and `-ncmoe`."
        )
    else:
        yield from _whole_layers(sample, fit, best, room)
    if not question.pinned and fit.knows_upload:
        yield from _pinning(sample, fit, best)


def _whole_layers(sample: Sample, fit: Fit, best: Estimate, room: int) -> Iterator[str]:
    """No cache, and the last layers' experts on the device for good."""
    layout = sample.layout
    sizes = {layer: group.n_expert * group.expert_bytes for group in layout.groups for layer in group.layers}
    on_host, moved = sorted(sizes), 0
    while on_host and moved + sizes[on_host[-1]] <= room:
        moved += sizes[on_host.pop()]
    uncached = price(sample, fit, CacheSettings(0, 0.0))
    if not (moved and on_host and uncached.known):
        return
    resident = price(sample, fit, sample.roomy)
    part = moved / sum(sizes.values())
    seconds = part * resident.seconds + (1 - part) * uncached.seconds
    if seconds * (1 + WORTH_A_RESTART) < best.seconds:
        yield (
            f"Whole layers on the device should be about {best.seconds / seconds - 1:.0%} faster than "
            f"{best.settings}. "
            f"Restart with `-ncmoe {on_host[-1] + 1} --moe-cache-mib 0`."
        )


def _pinning(sample: Sample, fit: Fit, best: Estimate) -> Iterator[str]:
    faster = replace(fit, costs=fit.costs._replace(upload=fit.costs.upload / 2), others=())
    benefit = best.seconds / price(sample, faster, best.settings).seconds - 1
    if benefit > WORTH_A_RESTART:
        yield (
            "The experts in RAM are not pinned. If pinning doubles the upload speed, as it often does, "
            f"it gains {benefit:.0%} or more. Restart with `--load-mode none` if the RAM can hold all "
            f"{sample.layout.host_bytes / MIB:.0f} MiB of them for good."
        )
