"""The size of a prefill chunk. Each one uploads the experts again, but a large one takes the cache's room."""

from collections.abc import Callable

from expertd.engine.placement.costs import Costs
from expertd.engine.protocol.config import MIB, Lengths
from expertd.engine.protocol.counters import MAX_CACHED_BATCH
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Model, Placement, Speeds

LARGEST_CHUNK = 4096  # other streams wait for a whole chunk
WORTH = 0.25  # of the device's own time for the prompts: what doubling must save


def enlarge_chunk(
    placement: Placement,
    model: Model,
    lengths: Lengths,
    speeds: Speeds,
    place_with: Callable[[int], Placement],
) -> Placement:
    """Doubles the chunk for as long as that pays, and costs nothing but cache."""
    layers = [model.experts[layer] for layer in placement.cacheable]
    token_bytes = model.n_used * sum(experts.each for experts in layers)
    costs = Costs(placement.cacheable_bytes, token_bytes, speeds, placement.cache.cpu_share)
    prompts = [length for length in lengths.prompts if length >= MAX_CACHED_BATCH]

    def seconds(chunk: int, cache_mib: int) -> float:
        cache = cache_mib * MIB
        return costs.prompts(prompts, chunk, cache) + costs.decode(lengths.generated_tokens, cache)

    while (chunk := 2 * placement.n_ubatch) <= min(LARGEST_CHUNK, placement.n_ctx):
        enough = seconds(placement.n_ubatch, placement.cache.size_mib) - WORTH * costs.compute(sum(prompts))
        if seconds(chunk, placement.cache.size_mib) >= enough:  # and so no need to measure it
            break
        try:
            larger = place_with(chunk)
        except UserError:
            break
        same = larger.plan == placement.plan and bool(larger.cache.size_mib) == bool(placement.cache.size_mib)
        if not same or larger.n_ubatch != chunk or seconds(chunk, larger.cache.size_mib) >= enough:
            break
        placement = larger
    return placement
