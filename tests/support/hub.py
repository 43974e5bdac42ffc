"""A model hub on loopback, with as much of its protocol as downloads and uploads need."""

import base64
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
        self.private = {}  # whether each repository that was created is so
        self.roles = {"writer": "write", "reader": "read"}  # of the user `me`, by token
        self.large_files = {}  # by their SHA-256
        self.refuses_commits = False

    def newest(self, name):
        return self.files[self.refs[name, "main"]]

    def commit(self, name, files, ref="main"):
        commit = hashlib.sha1(str(len(self.files)).encode()).hexdigest()
        self.files[commit] = files
        self.refs[name, ref] = self.refs[name, commit] = commit
        return commit

    def push(self, name, folder, ref="main"):
        """Make the folder's files a new commit, and return that."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        return self.commit(name, {str(path.relative_to(folder)): path.read_bytes() for path in paths}, ref)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        if self.server.is_down:
            return self._answer(503, b"", {})
        if path == "/api/whoami-v2":
            account = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": self._role()}}}
            return self._answer(200 if self._role() else 401, json.dumps(account).encode(), {})
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        name, kind, revision, file = re.fullmatch(pattern, path).groups()
        commit = self.server.refs.get((name, revision or "main"))
        if not commit:
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound" if kind else "RepoNotFound"})
        files = self.server.files[commit]
        if kind == "resolve":
            if file not in files:
                return self._answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return self._answer(200, files[file], {"X-Repo-Commit": commit, "ETag": _digest(files[file])})
        answer = {"id": name, "sha": commit, "siblings": [{"rfilename": one} for one in files]}
        answer["private"] = self.server.private.get(name, False)
        if kind == "tree":
            answer = [
                {"type": "file", "path": one, "size": len(content), "oid": _digest(content)}
                for one, content in files.items()
                if one.startswith(file)
            ]
        return self._answer(200, json.dumps(answer).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        body = self._body()
        if self._role() != "write" or (hub.refuses_commits and "/commit/" in path):
            return self._answer(403, b"", {})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            answer = {"url": f"{hub.url}/{name}"}
            if (name, "main") in hub.refs:
                return self._answer(409, json.dumps(answer).encode(), {})
            hub.private[name] = asked.get("private") or asked.get("visibility") == "private"
            hub.commit(name, {".gitattributes": b""})
        elif "/preupload/" in path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {one: "lfs" if one.endswith(".safetensors") else "regular" for one in paths}
            answer = {"files": [{"path": one, "uploadMode": modes[one], "shouldIgnore": False} for one in paths]}
        elif path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            answer = {
                "objects": [one | {"actions": {"upload": {"href": f"{hub.url}/{one['oid']}"}}} for one in objects]
            }
        else:
            answer = self._commit(re.fullmatch(r"/api/models/(.+)/commit/main", path)[1], body)
        return self._answer(200, json.dumps(answer).encode(), {})

    def do_PUT(self):
        content = self._body()
        self.server.large_files[hashlib.sha256(content).hexdigest()] = content
        self._answer(200, b"", {})

    def _commit(self, name, body):
        hub = self.server
        files = dict(hub.newest(name))
        for entry in map(json.loads, body.splitlines()):
            value = entry["value"]
            if entry["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif entry["key"] == "lfsFile":
                files[value["path"]] = hub.large_files[value["oid"]]
        commit = hub.commit(name, files)
        return {"commitUrl": f"{hub.url}/{name}/commit/{commit}", "commitOid": commit}

    def _role(self):
        return self.server.roles.get(self.headers.get("Authorization", "").removeprefix("Bearer "))

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def log_message(self, *_):
        pass

    def _answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _digest(content):
    return hashlib.sha1(content).hexdigest()
