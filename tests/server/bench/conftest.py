import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from expertd.server.cli.program import parse


@pytest.fixture(autouse=True)
def turns(tmp_path, monkeypatch):
    """Each test works in a folder of its own, with a short conversation in turns.json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "turns.json").write_text('{"short": [[200, 24], [300, 24]], "other": [[150, 40]]}')


@pytest.fixture
def bench(capsys):
    """Runs the command, and returns what it printed."""

    def run(*words):
        args = parse(["bench", *map(str, words)])
        assert args.run(args) == 0
        return capsys.readouterr().out

    return run


class OtherServer(ThreadingHTTPServer):
    """Somebody else's server, with no /health, whose faults a test chooses."""

    def __init__(self, models=("theirs",), word=lambda at: f" word{at}", ending=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.word, self.ending, self.requests = models, word, ending, []
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": name} for name in self.server.models]}).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        tokens = request["max_tokens"]
        usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": tokens}
        ending = [{"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}]
        if tokens > 1 and self.server.ending is not None:
            ending = self.server.ending
        self.send_response(200)
        self.end_headers()
        for chunk in [*({"choices": [{"text": self.server.word(at)}]} for at in range(tokens)), *ending]:
            self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def other_server():
    with ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(OtherServer(**options))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start
