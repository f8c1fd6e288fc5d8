"""Has Claude Code and Codex read a picture and go on, with a projector and without. CI does not run it.

    python -m tests.e2e.clients --claude PATH --codex PATH

The model is scripted. A relay adds only the sampling fields that start a script: first the call that reads
the picture, then greetings. The clients get a home of their own, and a proxy that leads nowhere.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from bench.harness.servers import serve
from bench.models.pictures import picture
from bench.synthetic import write_projector
from tests.parrot import say, write_parrot

CONTEXT = 65536
READERS = {"Read", "view_image"}  # each is a tool of a client, and the script that calls it
CODEX_CONFIG = """\
model = "local"
model_provider = "expertd"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.expertd]
name = "expertd"
base_url = "{url}/v1"
wire_api = "responses"
"""


class Relay(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        relay, route = self.server, self.path.partition("?")[0]
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        readers = READERS & {tool.get("name") for tool in fields.get("tools", [])}
        fields |= say(min(readers) if readers and not relay.called else "greeting")
        relay.called |= bool(readers)
        reply = relay.target.http.post(route, json=fields)
        relay.requests.append((reply.status_code, "image/png" in json.dumps(fields)))
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers["content-type"])
        self.end_headers()
        self.wfile.write(reply.content)


def turns(client, program, home, url):
    """The commands of two turns of one conversation, and their variables."""
    if client == "claude":
        env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "local"}
        env |= {"ANTHROPIC_DEFAULT_HAIKU_MODEL": "local", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT)}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        return [[program, "-p", "Look at red.png."], [program, "-c", "-p", "And now?"]], env
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(context=CONTEXT, url=url))
    run = [program, "exec", "--skip-git-repo-check"]
    return [[*run, "Look at red.png."], [*run, "resume", "--last", "And now?"]], {}


def converse(client, program, server, home):
    """Whether it greeted in both turns, and each request's status and whether it had the image."""
    (work := home / "work").mkdir(parents=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.target, relay.called, relay.requests = server, False, []
        (work / "red.png").write_bytes(picture("red", (320, 200)))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{relay.server_port}"
        commands, env = turns(client, program, home, url)
        env |= {"HOME": str(home), "PATH": os.environ["PATH"], "NO_PROXY": "127.0.0.1"}
        env |= {"HTTPS_PROXY": url, "HTTP_PROXY": url}
        options = {"cwd": work, "env": env, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        outputs = [subprocess.run(command, timeout=600, **options).stdout for command in commands]
        relay.shutdown()
    return all(b"Hello, world." in output for output in outputs), relay.requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--claude", type=Path)
    parser.add_argument("--codex", type=Path)
    programs = {client: path.absolute() for client, path in vars(parser.parse_args()).items() if path}
    failed = not programs
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        model = write_parrot(folder := Path(name))
        projector = write_projector(folder / "mmproj.gguf", "tiny-dense")
        for flags, sign in [(["--no-mmproj"], "a note in place of"), (["--mmproj", projector], "Encoded ")]:
            for client, program in programs.items():
                with serve(model, *flags, "--device", "cpu", "-t", 1, "-c", CONTEXT, "-v") as server:
                    greeted, requests = converse(client, program, server, folder / f"{client}{flags[0]}")
                    signs = server.log().count(sign)
                with_image = [status for status, has_image in requests if has_image]
                met = greeted and signs and len(with_image) >= 2 and {each for each, _ in requests} == {200}
                print(
                    f"{client} {flags[0]}: {requests}, {signs} of {sign!r}: {'met' if met else 'NOT MET'}",
                    flush=True,
                )
                failed |= not met
    sys.exit(failed)


if __name__ == "__main__":
    main()
