"""A model hub on loopback, with as much of its protocol as downloads need."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs = {}  # commits, by repository and revision
        self.files = {}  # their contents, by commit and path
        self.requests = []
        self.is_down = False

    def push(self, name, folder, ref="main"):
        """Make the folder's files a new commit, and return that."""
        commit = hashlib.sha1(str(len(self.files)).encode()).hexdigest()
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.files[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.refs[name, ref] = self.refs[name, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        if self.server.is_down:
            return self._answer(503, b"", {})
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        name, kind, revision, file = re.fullmatch(pattern, path).groups()
        commit = self.server.refs.get((name, revision or "main"))
        if not commit:
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files[commit]
        if kind == "resolve":
            if file not in files:
                return self._answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return self._answer(200, files[file], {"X-Repo-Commit": commit, "ETag": _digest(files[file])})
        answer = {"id": name, "sha": commit, "siblings": [{"rfilename": one} for one in files]}
        if kind == "tree":
            answer = [
                {"type": "file", "path": one, "size": len(content), "oid": _digest(content)}
                for one, content in files.items()
                if one.startswith(file)
            ]
        return self._answer(200, json.dumps(answer).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(content):
    return hashlib.sha1(content).hexdigest()
