"""Which of the default drafts are worth their memory. Pure: it learns what each takes from `place`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

from expertd.engine.protocol.config import DraftConfig, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Model, Placement

# The part of the cache, and of the context, that each may take. N-grams gain nothing on prose.
HEAD_MAY_TAKE = 0.2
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
    if has_head := wanted.uses_head and (model.has_head or bool(wanted.paths)):
        with suppress(UserError):
            if _takes_at_most(HEAD_MAY_TAKE, placed(wanted), placed(None)):
                return _because(placed(wanted), "Drafts come from n-grams and the model's MTP head")
    ngrams = replace(wanted, types=wanted.ngram_types, paths=())
    with suppress(UserError):
        # Only a recurrent state needs memory to take a draft back.
        if not model.recurrent or _takes_at_most(NGRAMS_MAY_TAKE, placed(ngrams), placed(None)):
            no_head = ", as the MTP head does not fit beside the cache" * has_head
            return _because(placed(ngrams), f"Drafts come from n-grams{no_head}")
    return _because(placed(None), "There are no drafts, as this model or its memory does not allow them")


def _takes_at_most(part: float, drafted: Placement, plain: Placement) -> bool:
    return (
        replace(drafted.plan, n_ctx=plain.plan.n_ctx) == plain.plan
        and drafted.n_ctx >= (1 - part) * plain.n_ctx
        and drafted.cache.size_mib >= (1 - part) * plain.cache.size_mib
    )


def _because(placement: Placement, reason: str) -> Placement:
    return replace(placement, reasons=(*placement.reasons, f"{reason}; --spec-type sets that."))
