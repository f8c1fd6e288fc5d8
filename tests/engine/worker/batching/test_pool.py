import pytest

from expertd.engine.worker.batching.conversations import MAX_CHECKPOINTS, shared_length
from expertd.engine.worker.batching.pool import LAST_LINES, TAIL
from tests.engine.toy_model import Toy, answer, text

every_memory = pytest.mark.parametrize("rewind", [None, 0, 6], ids=["plain", "recurrent", "window"])


def test_shared_length():
    for length in range(20):
        same = list(range(length))
        assert shared_length([*same, 50, 1], [*same, 51, 1, 2]) == shared_length(same, [*same, 1]) == length


@every_memory
@pytest.mark.parametrize("slots", [1, 2, 4])
def test_interleaved_conversations_keep_their_prefixes(rewind, slots):
    toy = Toy(slots=slots, capacity=400, rewind=rewind)
    system = text(0, 50)
    histories = [system + text(seed, 60) for seed in (1, 2, 3)]
    for turn in range(4):
        for index, history in enumerate(histories):
            timings = toy.ask(history, 10, turn_starts=(50,))
            # The last token of a reply is never computed, so it is new too.
            assert timings.prefilled_tokens == (21 if turn else 60 if index else 110)
            history += answer(history, 10) + text(turn, 20)
    assert len(toy.pool.host.parked) <= 3  # a later turn replaces the earlier one


@every_memory
def test_a_title_request_that_extends_the_conversation_leaves_it_its_prefix(rewind):
    toy = Toy(slots=1, rewind=rewind)
    history = text(0, 100) + answer(text(0, 100), 50)
    toy.ask(text(0, 100), 50)
    toy.ask(history + text(1, 40))
    assert toy.ask(history + text(2, 40)).cached_tokens >= 149


@every_memory
def test_a_turn_that_rewrites_the_reply_resumes_near_the_end_of_the_prompt(rewind):
    toy = Toy(rewind=rewind)
    toy.ask(text(0, 100), 50)
    assert toy.ask(text(0, 100)[:-3] + text(1, 40)).cached_tokens >= 100 - TAIL
    assert sum(bool(slot.tokens) for slot in toy.pool.slots) == 1


def test_a_branch_is_checkpointed_where_it_was_seen():
    toy = Toy(rewind=0)
    assert [toy.ask(text(0, 80) + text(seed, 50)).cached_tokens for seed in (1, 2, 3)] == [0, 0, 80]


def test_a_long_conversation_keeps_few_checkpoints_and_the_first_among_them():
    toy = Toy(rewind=0, capacity=2000)
    history = text(0, 100)
    for turn in range(20):
        toy.ask(history, turn_starts=(40,))
        history += answer(history, 4) + text(turn, 60)
    assert len(toy.pool.slots[-1].checkpoints) == MAX_CHECKPOINTS
    assert toy.ask(history[:40] + text(30, 20)).cached_tokens == 40


def changed_at(prompt, position):
    return [*prompt[:position], prompt[position] ^ 1, *prompt[position + 1 :]]


@pytest.mark.parametrize(
    ("starts", "end", "when_costly"),
    [
        ((1480,), 1480, 1480 - LAST_LINES),  # a user's message
        ((100, 1480), 1480, 1480 - LAST_LINES),  # after a system prompt
        ((1400, 1480), 1400, 1000),  # the system prompt itself
        ((), 1500, 1000),  # a prompt with no messages
    ],
)
def test_a_changed_last_line_of_a_long_message_rereads_little(starts, end, when_costly):
    for costly, cached in [(False, end - LAST_LINES), (True, when_costly)]:
        toy = Toy(rewind=0, capacity=4000, chunk=500, costly_batches=costly)
        toy.ask(prompt := text(0, 1500), 1, turn_starts=starts)
        assert toy.ask(changed_at(prompt, end - 50), 1, turn_starts=starts).cached_tokens == cached


@pytest.mark.parametrize("costly", [False, True])
def test_an_agents_turns_take_no_more_batches_for_it_and_keep_the_system_prompt(costly):
    toy = Toy(rewind=0, capacity=16000, chunk=1000, costly_batches=costly)
    toy.ask(history := text(0, 1400), 1, turn_starts=(1300, 1395))
    assert [len(batch.chunks[0].tokens) for batch in toy.batches] == (
        [1000, 300, 92, 8] if costly else [1000, 44, 256, 92, 8]
    )
    for turn in range(MAX_CHECKPOINTS):
        toy.batches.clear()
        history += text(turn + 1, 1400)  # a tool's result
        toy.ask(history, 1, turn_starts=(1300, len(history) - 5))
        assert [len(batch.chunks[0].tokens) for batch in toy.batches] == [1000, 392, 8]
    assert len(toy.pool.slots[-1].checkpoints) == MAX_CHECKPOINTS
    assert toy.ask(history[:1300] + text(30, 20)).cached_tokens == 1300


@pytest.mark.parametrize(("costly", "cached"), [(False, 1580 - LAST_LINES), (True, 1100)])
def test_a_long_message_in_a_later_turn_can_be_edited(costly, cached):
    toy = Toy(rewind=0, capacity=4000, chunk=500, costly_batches=costly)
    toy.ask(text(0, 100), 1)
    toy.ask(prompt := text(0, 100) + text(1, 1500), 1, turn_starts=(110, 1580))
    assert toy.ask(changed_at(prompt, 1550), 1).cached_tokens == cached


def test_host_ram_forgets_the_oldest_conversation_first():
    toy = Toy(slots=1, host_bytes=1000)  # two of these conversations, not three
    for seed in range(4):
        toy.ask(text(seed, 100))
    assert [toy.ask(text(seed, 100)).cached_tokens for seed in (1, 2, 0)] == [99, 99, 0]


@every_memory
def test_a_state_that_does_not_restore_is_computed_again(rewind):
    toy = Toy(slots=1, rewind=rewind)
    toy.ask(text(0, 100))
    toy.ask(text(1, 100))
    toy.memory.restore = lambda *_, partial: False
    assert toy.ask(text(0, 100)).cached_tokens == 0


def test_background_traffic_pushes_no_conversation_out_of_host_ram():
    toy = Toy(slots=1, host_bytes=1000)
    toy.ask(text(0, 100))
    for seed in range(1, 6):
        toy.ask(text(seed, 100), background=True)
    assert toy.ask(text(0, 100)).cached_tokens == 99
