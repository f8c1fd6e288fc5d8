import codecs

import pytest

from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.senders import Sender, Tier
from expertd.server.keys.key_file import ApiKey, read_key_file
from expertd.server.keys.keyring import Keyring, Keys
from expertd.server.settings.access import api_keys
from expertd.server.settings.schema import Settings


@pytest.fixture
def read(tmp_path):
    def keys_in(text):
        (path := tmp_path / "keys.txt").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
        return read_key_file(path)

    return keys_in


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("key", ApiKey("key")),
        ("  key  # Bob ", ApiKey("key", "Bob")),
        ("key\t#Zoë's   laptop #2", ApiKey("key", "Zoë's laptop #2")),
        ("key\u00a0# Bob", ApiKey("key", "Bob")),
        ("key #", ApiKey("key")),
        ("a#b", ApiKey("a#b")),
        ("c2VjcmV0==", ApiKey("c2VjcmV0==")),
        ("load-models", ApiKey("load-models")),
        ("open sesame", ApiKey("open sesame")),
        ("key tier=flex", ApiKey("key", tier=Tier.FLEX)),
        ("key  Load-Models  Tier=Priority # UI", ApiKey("key", "UI", Tier.PRIORITY, loads_models=True)),
    ],
)
def test_a_line_is_a_key_its_options_and_its_name(read, line, key):
    assert read(f"# The team\n\n{line}\n{line}\n") == [key]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nobody\n", "holds no key"),
        ("a\nsecret tier=fast", "line 2 .* not known"),
        ("secret load_model # UI", "line 1 .* not known"),
        ("secret name=Bob", "line 1 .* not known"),
        ("secret tier=flex tier=priority", "line 1 .* not known"),
        ("secret tier = flex", "line 1 .* not known"),
        ("secret # Bob, tier=flex", "line 1 .* option in its name"),
        ("secret # Ann\nsecret # Bob", "line 2 .* repeats a key"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_shows_no_key(read, text, cause):
    with pytest.raises(UserError, match=cause) as caught:
        read(text)
    assert "secret" not in str(caught.value)


def test_a_name_without_its_sign_gets_a_warning(read, caplog):
    read("secret Bob")
    assert "write KEY # NAME" in caplog.text


def test_the_file_names_a_key_that_a_flag_gave_too(tmp_path):
    (path := tmp_path / "keys.txt").write_text("b # Bob")
    assert api_keys(Settings(api_key="a,b", api_key_file=path)) == [ApiKey("a"), ApiKey("b", "Bob")]


@pytest.mark.parametrize(
    ("allowed", "asked", "got"),
    [(0, -9, 0), (0, 0, 0), (0, 9, 1), (-1, -9, -1), (-1, 0, 0), (1, -9, 1), (1, 0, 1)],
)
def test_a_request_gets_no_better_tier_than_its_key(allowed, asked, got):
    assert ApiKey("key", "Bob", Tier(allowed)).sender(asked) == Sender("Bob", Tier(got))


def test_a_key_with_no_name_keeps_its_number_when_another_goes():
    keyring = Keyring(Keys("admin", [ApiKey("a"), ApiKey("b")]))
    first, second = (keyring.caller(secret.__eq__) for secret in "ab")
    keyring.replace(Keys("admin", [ApiKey("c"), ApiKey("b")]))
    assert keyring.names == ["key-3", "key-2"]
    assert (first.revoked.is_set(), second.revoked.is_set()) == (True, False)
    assert keyring.secrets == {"admin", "a", "b", "c"}


@pytest.mark.parametrize("keys", [Keys("admin", [ApiKey("a")]), Keys("admin", metrics="m")])
def test_a_reload_never_leaves_the_server_open(keys):
    keyring = Keyring(keys)
    with pytest.raises(UserError, match="without a key"):
        keyring.replace(Keys("admin"))
    assert keyring.keys.all == keys.all
