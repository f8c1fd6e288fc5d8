"""An MTP head's passes, whose guesses no reply shows."""

import pytest

from expertd.engine.protocol.config import DraftConfig, EngineConfig
from expertd.engine.protocol.messages import Generate, Token
from tests.engine.children import child_process
from tests.engine.engines import DEFAULTS, F32_ATTENTION, GREEDY, text, untied

TEXT = text(1, 200)
# Each step's length, and how many of its tokens are right. The head rests for longer than its backlog holds.
ROUND = [(3, 3), (1, 0), (2, 1), (3, 2), (0, 0), (3, 0), (1, 1)]
STEPS = [*ROUND * 3, *[(0, 0)] * 45, *ROUND]


def play(path):
    """The confidences of each draft by position, in steps and after prompts, and each step's new graphs."""
    from expertd.engine.llama.library import llama
    from expertd.engine.worker.batching.requests import Batch, Chunk, Request
    from expertd.engine.worker.batching.runner import Runner
    from expertd.engine.worker.drafts.drafter import Drafter
    from expertd.engine.worker.loading.loader import load

    config = DraftConfig(("draft-mtp",), fixed=True)
    card = {"device": "emulated", "cpu_moe": True, "moe_cache_mib": 2, "drafts": config}
    loaded = load(EngineConfig((path,), **DEFAULTS | F32_ATTENTION | card))
    runner, drafter = Runner(loaded.model, loaded.context), Drafter(config, loaded)

    def reused():
        return sum(llama.llama_perf_context(each).n_reused for each in (loaded.context, loaded.draft.context))

    def run(phase, chunk, accepted=0):
        runner.run(batch := Batch(phase, [chunk]))
        drafter.observe(batch, [[Token(0)] * (1 + accepted)])
        assert drafter.memory.cut(0, chunk.start + len(chunk.tokens) + accepted)

    def read(id, at, steps):
        drafter.memory.clear(0)
        request, confidences, built = Request(id, Generate(TEXT, 1, GREEDY), TEXT[:at], 1000, 0), {}, []
        run("prefill", Chunk(request, 0, 0, TEXT[:at]))
        for length, right in steps:
            request.tokens, before = TEXT[: at + 1], reused()
            chunk = Chunk(request, 0, at, [TEXT[at]])
            assert len(drafter.propose([chunk], [length])[0]) == length
            confidences[at] = drafter._drafts[0].confidences
            run(
                "decode",
                chunk._replace(draft=[*TEXT[at + 1 : at + 1 + right], *[7] * (length - right)]),
                right,
            )
            built.append(1 + length - (reused() - before))
            at += 1 + right
        return confidences, built

    confidences, built = read(0, 5, STEPS)
    drafted = [at for at, each in confidences.items() if each]
    prompted = {at: read(at, at, [(3, 0)])[0][at] for at in drafted[::3]}
    return confidences, prompted, built


@pytest.mark.parametrize("shape", ["tiny-mtp", "tiny-qwen4exp-mtp"])
def test_a_head_guesses_as_after_a_prompt_in_one_pass_a_token_and_with_no_new_graph(synthetic, shape):
    with child_process() as child:
        confidences, prompted, built = child.submit(play, synthetic(untied(shape))).result()
    assert len({each[0] for each in prompted.values()}) == len(prompted) > 6
    for at, expected in prompted.items():
        assert confidences[at] == pytest.approx(expected[: len(confidences[at])], abs=1e-4)
    assert sum(built[: len(ROUND)]) > 0
    assert built[2 * len(ROUND) : 3 * len(ROUND)] == [0] * len(ROUND)
