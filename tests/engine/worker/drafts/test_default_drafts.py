import pytest

from expertd.engine.protocol.config import CacheSettings, DraftConfig, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Model, Placement, Plan
from expertd.engine.worker.loading.default_drafts import place_with_drafts

BOTH, NGRAMS = ("draft-mtp", "ngram-simple"), ("ngram-simple",)


def chosen(model, head_mib, state_mib, optional=True):
    """On a card with 1,000 MiB for the cache."""

    def place(config):
        drafts = config.drafts
        left = 1000 - (head_mib * drafts.uses_head + state_mib if drafts else 0)
        if left < 0:
            raise UserError("It does not fit.")
        rest = dict.fromkeys(Placement.__dataclass_fields__)
        known = {"plan": Plan(4096, 9), "cache": CacheSettings(left, 0), "n_ctx": 4096, "reasons": ()}
        return Placement(**rest | known)

    drafts = place_with_drafts(
        EngineConfig((), drafts=DraftConfig(BOTH, optional=optional)), model, place
    ).drafts
    return drafts and drafts.types


@pytest.mark.parametrize(
    ("has_head", "head_mib", "state_mib", "types"),
    [
        (False, 0, 0, NGRAMS),
        (True, 150, 0, BOTH),
        (True, 450, 0, BOTH),
        (True, 550, 0, NGRAMS),
        (True, 2000, 0, NGRAMS),
        (False, 0, 20, NGRAMS),
        (False, 0, 100, None),
        (True, 50, 100, BOTH),
        (True, 450, 100, None),
    ],
)
def test_a_default_draft_is_left_out_if_it_takes_too_much_of_the_cache(has_head, head_mib, state_mib, types):
    assert chosen(Model(8, 4096, 4, {}, state_mib > 0, has_head), head_mib, state_mib) == types


def test_drafts_that_were_asked_for_never_give_way():
    model = Model(8, 4096, 4, {}, has_head=True)
    assert chosen(model, 900, 0, optional=False) == BOTH
    with pytest.raises(UserError):
        chosen(model, 2000, 0, optional=False)
