"""Which inputs share a batch, and that each request ends once."""

from expertd.engine.protocol.messages import Embed, Failed, Finished, Generate, Started, Submit, Vectors
from expertd.engine.protocol.senders import Sender
from expertd.engine.worker.embedding.packer import Packer


def packer(*requests):
    made = Packer(batch_tokens=10, sequences=4, max_tokens=20, n_vocab=100)
    for id, inputs in enumerate(requests):
        prompt = [token for each in inputs for token in each]
        made.add(Submit(id, Generate(prompt, 0, embed=Embed(tuple(map(len, inputs)))), 0))
    return made


def step(made):
    batch = made.pack()
    made.deliver(batch, [None if each.tokens == [13] else bytes(each.tokens) for each in batch])
    return [each.tokens for each in batch]


def kinds(made):
    return [(id, type(event)) for id, event in made.take_events()]


def test_a_batch_is_bounded_by_tokens_and_by_sequences_and_a_long_input_is_alone():
    inputs = [[1] * 6, [2] * 4, [3] * 15, *[[4]] * 5]
    made = packer(inputs)
    assert [step(made) for _ in range(5)] == [inputs[:2], inputs[2:3], inputs[3:7], inputs[7:], []]
    assert made.take_events()[1] == (0, Vectors(list(map(bytes, inputs))))


def test_a_query_does_not_wait_for_a_corpus():
    made = packer([[1] * 5] * 100, [[2]])
    assert step(made) == [[1] * 5, [2]]
    assert kinds(made) == [(0, Started), (1, Started), (1, Vectors), (1, Finished)]
    made.cancel(0)
    made.cancel(1)
    assert (kinds(made), step(made)) == ([(0, Finished)], [])


def test_a_bad_input_ends_its_own_request_alone():
    made = packer([[100]], [[1] * 21], [[]], [[13], [1]], [[2]])
    step(made)
    ends = [(id, kind) for id, kind in kinds(made) if kind in (Failed, Finished)]
    assert ends == [(0, Failed), (1, Failed), (2, Failed), (3, Failed), (4, Finished)]


def test_a_keys_query_does_not_wait_for_anothers_many_requests():
    made = packer(*[[[1] * 5] * 2] * 50)
    made.add(Submit(50, Generate([2], 0, embed=Embed((1,)), sender=Sender("ann")), 0))
    assert step(made) == [[1] * 5, [2]]
