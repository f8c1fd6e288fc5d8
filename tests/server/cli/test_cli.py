import os
import subprocess

import pytest

from bench.harness.servers import expertd
from expertd.engine.protocol.errors import UserError
from expertd.server.cli.program import parse
from expertd.server.settings.flags import choices_of, default_of, value_name_of
from expertd.server.settings.schema import Settings


def test_a_reader_that_has_left_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(expertd("doctor", "--device", "cpu"), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, b"BrokenPipeError" in result.stderr) == (141, False)


def test_the_help_has_groups_value_names_defaults_and_choices(capsys):
    with pytest.raises(SystemExit):
        parse(["serve", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith("usage: expertd serve [MODEL] [FLAG ...] Serve")
    assert "Placement and the cache: --device, -dev NAME,... Where" in text
    assert "--port PORT The port to listen on. (default: 8080)" in text
    assert "--moe-cache-mib MIB How much" in text
    assert "(choices: auto, classlru, value; default: auto)" in text
    assert "(choices: none, layer, row, tensor; default: layer)" in text
    assert [name for name in Settings.model_fields if value_name_of(name) == "TEXT"] == [
        "dry_sequence_breakers"
    ]


def test_each_default_and_choice_in_the_help_is_one_that_the_setting_takes():
    defaults = {name: default for name in Settings.model_fields if (default := default_of(name))}
    assert Settings(**defaults).model_dump() == Settings().model_dump()
    choices = {name: choices for name in Settings.model_fields if (choices := choices_of(name))}
    for turn in range(max(map(len, choices.values()))):
        Settings(**{name: each[turn % len(each)] for name, each in choices.items()})


def test_a_mistyped_command_gets_a_suggestion():
    with pytest.raises(UserError, match=r"did you mean serve\?"):
        parse(["server", "model.gguf"])
