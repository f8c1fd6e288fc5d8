"""Enough of the Hugging Face Hub's HTTP interface to list and download files, on loopback."""

import copy
import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repo -> file name -> bytes
        self.gated = {}  # repo -> the token that opens it
        self.commit = "c" * 40
        self.history = {}  # an earlier commit -> its repos
        self.tags = {}  # name -> commit
        self.requests = []
        self.sent = 0  # bytes of files
        self.budget = None  # bytes of files that it sends before every connection drops
        self.per_response = None  # bytes that it sends before one connection drops
        self.knows_ranges = True
        self.corrupts = False
        self.stale_token = None  # one that it refuses
        self.limit = lambda method, path: None  # the headers of a 429, if that request is to get one
        self.before_drop = lambda: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def upload(self, repo, files):
        """Makes a new commit."""
        self.history[self.commit] = copy.deepcopy(self.repos)
        self.commit = hashlib.sha1(self.commit.encode()).hexdigest()
        self.repos[repo] |= files

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(unquote(path))
        match = re.fullmatch(
            r"(/api/models|/cdn)?/([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+)/?(.*))?", path
        )
        area, repo, revision, name = map(unquote, match.groups("") if match else [""] * 4)
        if (headers := hub.limit(self.command, path)) is not None:
            return self.reply(429, headers)
        if self.headers["Authorization"] == f"Bearer {hub.stale_token}":
            return self.reply(401, {"X-Error-Message": 'User Access Token "old" is expired'})
        if repo not in hub.repos:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = hub.commit if revision in ("", "main") else hub.tags.get(revision, revision)
        if not (repos := (hub.history | {hub.commit: hub.repos}).get(commit)):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if area == "/api/models":
            sized = "blobs=true" in self.path.lower()
            siblings = [
                {"rfilename": name} | ({"size": len(data)} if sized else {})
                for name, data in repos[repo].items()
            ]
            return self.reply(200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[repo]}":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        data = repos[repo][name]
        about = {
            "X-Repo-Commit": commit,
            "X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"',
            "X-Linked-Size": len(data),
        }
        if self.command == "HEAD":
            return self.reply(200, about)
        if area != "/cdn":
            return self.reply(302, about | {"Location": f"{hub.url}/cdn{self.path}"})
        return self.send_file(data[:-1] + bytes([data[-1] ^ 1]) if hub.corrupts else data)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def send_file(self, data):
        hub, status = self.server, 200
        if hub.knows_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, data = 206, data[int(wanted[1]) : int(wanted[2]) + 1]
        body = data[: hub.per_response][: None if hub.budget is None else hub.budget - hub.sent]
        hub.sent += len(body)
        self.reply(status, {"Content-Length": len(data)}, body)
        if len(body) < len(data):
            hub.before_drop()
