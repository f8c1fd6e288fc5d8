"""A model and its head, with no engine around them."""

from expertd.engine.protocol.config import DraftConfig, EngineConfig
from expertd.engine.protocol.messages import Generate
from tests.engine.children import child_process
from tests.engine.engines import DEFAULTS, GREEDY, text


def restore_damaged(path):
    """With the model's part spoilt, and then the head's: whether it restores, and both of their lengths."""
    from expertd.engine.llama.library import llama
    from expertd.engine.worker.batching.requests import Batch, Chunk, Request
    from expertd.engine.worker.batching.runner import Runner
    from expertd.engine.worker.drafts.drafter import Drafter
    from expertd.engine.worker.drafts.memory import PART_SIZE
    from expertd.engine.worker.loading.loader import load

    config, tokens = DraftConfig(("draft-mtp",)), text(1, 40)
    loaded = load(EngineConfig((path,), **DEFAULTS, drafts=config))
    runner, drafter = Runner(loaded.model, loaded.context), Drafter(config, loaded)
    batch = Batch("prefill", [Chunk(Request(0, Generate(tokens, 1, GREEDY), tokens, 99, 0), 0, 0, tokens)])
    drafter.observe(batch, runner.run(batch)[0])
    state, found = drafter.memory.save(0, partial=False), []
    memories = [llama.llama_get_memory(each) for each in (loaded.context, loaded.draft.context)]
    for start in (PART_SIZE.size, 2 * PART_SIZE.size + PART_SIZE.unpack_from(state)[0]):
        drafter.memory.clear(0)
        restored = drafter.memory.restore(0, state[:start] + b"????" + state[start + 4 :], partial=False)
        found.append((restored, [llama.llama_memory_seq_pos_max(each, 0) + 1 for each in memories]))
    return found


def test_a_conversation_does_without_a_heads_part_that_cannot_be_read(synthetic):
    with child_process() as child:
        found = child.submit(restore_damaged, synthetic("tiny-mtp")).result()
    assert found == [(False, [0, 0]), (True, [40, 0])]
