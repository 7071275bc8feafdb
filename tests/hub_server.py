"""A model hub on this machine, with as much of the Hugging Face API as a download uses."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = r"(?P<name>[^/]+/[^/]+)"
ROUTES = {
    "info": re.compile(rf"/api/models/{NAME}(/revision/(?P<revision>[^/]+))?"),
    "tree": re.compile(rf"/api/models/{NAME}/tree/(?P<revision>[^/]+)"),
    "file": re.compile(rf"/{NAME}/resolve/(?P<revision>[^/]+)/(?P<file>.+)"),
}


@dataclass
class Model:
    revisions: dict = field(default_factory=dict)  # Each commit's files, the newest last.
    token: str | None = None  # With one, the model is gated: all may list it, but not read it.
    claimed_sizes: dict = field(default_factory=dict)


def digest(contents):
    return hashlib.sha1(contents).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}
        self.requests = []
        self.files_sent = []
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def publish(self, name, files):
        """Returns the new revision."""
        revision = digest(repr(files).encode())
        self.models.setdefault(name, Model()).revisions[revision] = files
        return revision


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        for route, pattern in ROUTES.items():
            if found := pattern.fullmatch(unquote(urlsplit(self.path).path)):
                return self.serve(route, **found.groupdict())
        return self.reply(404)

    do_HEAD = do_GET

    def serve(self, route, name, revision, file=None):
        if not (model := self.server.models.get(name)):
            return self.refuse(401, "RepoNotFound")
        if revision in (None, "main"):
            revision = list(model.revisions)[-1]
        if (files := model.revisions.get(revision)) is None:
            return self.refuse(404, "RevisionNotFound")
        if route == "info":
            return self.reply(200, json.dumps({"id": name, "sha": revision}).encode())
        if route == "tree":
            sizes = {path: len(contents) for path, contents in files.items()} | model.claimed_sizes
            tree = [
                {"type": "file", "path": path, "size": sizes[path], "oid": digest(contents)}
                for path, contents in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if model.token and self.headers["Authorization"] != f"Bearer {model.token}":
            return self.refuse(401, "GatedRepo")
        if file not in files:
            return self.refuse(404, "EntryNotFound")
        if self.command == "GET":
            self.server.files_sent.append(file)
        headers = {"X-Repo-Commit": revision, "ETag": f'"{digest(files[file])}"'}
        return self.reply(200, files[file], headers)

    def refuse(self, status, code):
        self.reply(status, headers={"X-Error-Code": code})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
