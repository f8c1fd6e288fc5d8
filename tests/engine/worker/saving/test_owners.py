"""Two owners on the toy model: in the pool, in host RAM, and on disk across restarts."""

import json
import os
import random
import struct
import zlib

import pytest

from expertd.engine.worker.saving.identity import Identity
from tests.engine.toy_model import answer, text
from tests.engine.worker.saving.test_archive import OTHER_SETTINGS, OURS, Saving, files, save

every_memory = pytest.mark.parametrize("rewind", [None, 0, 6], ids=["plain", "recurrent", "window"])
UPGRADED = Identity(OTHER_SETTINGS, old_name=OURS)


def script(seed):
    """Prompts that repeat, continue and branch off earlier ones of either owner. None is a restart."""
    rng, known = random.Random(seed), [text(0, 40)]
    for _ in range(30):
        earlier = rng.choice(known)
        prompt = earlier[: rng.choice((len(earlier), rng.randint(1, len(earlier))))]
        prompt += text(rng.randrange(1000), rng.choice((1, 40)))
        known += [prompt, prompt + answer(prompt, 4)]
        yield (rng.choice("ab"), prompt) if rng.random() < 0.9 else None


def counts(path, steps, **options):
    toy, found = Saving(path, **options), {"a": [], "b": []}
    for step in steps:
        if step:
            found[step[0]].append(toy.ask(step[1], owner=step[0]).cached_tokens)
            toy.rest()
        else:
            toy.archive.close()
            toy = Saving(path, **options)
    toy.archive.close()
    return found


@every_memory
@pytest.mark.parametrize("seed", range(2))
def test_with_room_for_both_each_gets_what_it_would_alone(tmp_path, rewind, seed):
    steps, room = list(script(seed)), {"slots": 32, "capacity": 10**5, "rewind": rewind}
    mixed = counts(tmp_path / "mixed", steps, **room)
    for owner in "ab":
        own = [step for step in steps if not step or step[0] == owner]
        assert mixed[owner] == counts(tmp_path / owner, own, **room)[owner]
        assert any(mixed[owner])


@every_memory
@pytest.mark.parametrize("seed", range(2))
def test_where_they_compete_for_room_what_the_other_wrote_makes_no_difference(tmp_path, rewind, seed):
    steps, tight = list(script(seed)), {"slots": 2, "host_bytes": 3000, "rewind": rewind}
    # A first token that b never uses leaves a's prompts their lengths, and nothing in common with b's.
    secret = [("a", [49, *step[1][1:]]) if step and step[0] == "a" else step for step in steps]
    assert counts(tmp_path / "1", steps, **tight)["b"] == counts(tmp_path / "2", secret, **tight)["b"]


def test_a_request_does_not_wait_for_another_owners_prefix(tmp_path):
    with Saving(tmp_path) as toy:
        ids = [toy.add(text(1, 100), owner=owner) for owner in "aba"]
        toy.step()
        assert [bool(toy.events[id]) for id in ids] == [True, True, False]
        toy.drain()
        assert [toy.events[id][0].cached_tokens > 0 for id in ids] == [False, False, True]


@pytest.fixture
def old_folder(tmp_path):
    """With one file of version 1, which holds `text(1, 100)` and three tokens of the reply."""
    save(tmp_path, 1)
    (path,) = files(tmp_path)
    data = path.read_bytes()
    end = 16 + struct.unpack_from("<I", data, 8)[0]
    header = json.dumps({k: v for k, v in json.loads(data[16:end]).items() if k != "owner"}).encode()
    path.write_bytes(struct.pack("<4sIII", b"EXCV", 1, len(header), zlib.crc32(header)) + header + data[end:])
    return tmp_path


def test_an_old_file_goes_to_the_first_owner_who_sends_all_of_it(old_folder):
    whole, (old,) = text(1, 100) + answer(text(1, 100), 3), files(old_folder)
    with Saving(old_folder, UPGRADED) as toy:
        for guesser, guess in enumerate((whole[:50], whole[:-1], [*whole[:-1], 0, 1])):
            assert toy.ask(guess, owner=str(guesser)).cached_tokens == 0
        assert [toy.ask([*whole, 5], owner=owner).cached_tokens for owner in "ab"] == [103, 0]
    assert not old.exists()
    with Saving(old_folder, UPGRADED) as toy:
        assert [toy.ask([*whole, 6], owner=owner).cached_tokens for owner in "ca"] == [0, 103]


def test_without_keys_any_part_of_an_old_file_is_reused_and_a_new_one_is_nobody_elses(old_folder):
    with Saving(old_folder, UPGRADED) as toy:
        assert toy.ask(text(1, 100)).cached_tokens == 99
    with Saving(old_folder, UPGRADED) as toy:
        assert toy.ask(text(1, 100) + answer(text(1, 100), 9), owner="a").cached_tokens == 0


def test_an_old_file_is_kept_but_not_used_if_the_model_is_newer(old_folder, caplog):
    (old,) = files(old_folder)
    os.utime(old, ns=(5, 5))
    assert Saving(old_folder, UPGRADED._replace(since_ns=6)).folder.scan() == []
    assert "may have changed since" in caplog.text
    assert len(Saving(old_folder, UPGRADED._replace(since_ns=5)).folder.scan()) == 1
