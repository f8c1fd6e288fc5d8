"""Which of the default drafts are worth their memory. Pure: it learns what each takes from `place`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from expertd.engine.protocol.config import DraftConfig, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Model, Placement

# The part of the cache, and of the context, that each may take. N-grams gain nothing on prose.
HEAD_MAY_TAKE = 0.5
NGRAMS_MAY_TAKE = 0.03


def place_with_drafts(
    config: EngineConfig, model: Model, place: Callable[[EngineConfig], Placement]
) -> Placement:
    """Drafts that were asked for are kept, or refused. Optional ones give way to the model."""

    @cache
    def placed(drafts: DraftConfig | None) -> Placement:
        return replace(place(replace(config, drafts=drafts)), drafts=drafts)

    if not (wanted := config.drafts) or not wanted.optional:
        return placed(wanted)
    no_head = []
    if wanted.uses_head and (model.has_head or wanted.paths):
        head = f"the MTP head {wanted.paths[0].name}" if wanted.paths else "the model's MTP head"
        try:
            if _takes_at_most(HEAD_MAY_TAKE, placed(wanted), placed(None)):
                return _because(placed(wanted), f"Drafts come from n-grams and {head}")
            no_head = ["The MTP head is left out: it would take too much of the model's memory."]
        except UserError as error:
            no_head = [f"The MTP head is left out. {error}"]
    ngrams = wanted.only_ngrams
    with suppress(UserError):
        # Only a recurrent state needs memory to take a draft back.
        if not model.recurrent or _takes_at_most(NGRAMS_MAY_TAKE, placed(ngrams), placed(None)):
            return _because(placed(ngrams), "Drafts come from n-grams", no_head)
    return _because(
        placed(None), "There are no drafts, as this model or its memory does not allow them", no_head
    )


def _takes_at_most(part: float, drafted: Placement, plain: Placement) -> bool:
    has_head = drafted.drafts is not None and drafted.drafts.uses_head  # which is worth moving experts to RAM
    return (
        drafted.plan.n_gpu_layers >= plain.plan.n_gpu_layers
        and bool(drafted.disk) <= bool(plain.disk)
        and (has_head or drafted.plan.host_layers == plain.plan.host_layers)
        and drafted.n_ctx >= (1 - part) * plain.n_ctx
        and drafted.cache.size_mib >= (1 - part) * plain.cache.size_mib
    )


def _because(placement: Placement, reason: str, before: Sequence[str] = ()) -> Placement:
    return replace(placement, reasons=(*placement.reasons, *before, f"{reason}; --spec-type sets that."))
