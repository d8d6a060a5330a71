"""A real MinIO with separate read and write keys, behind a proxy that watches and breaks things."""

import http.client
import json
import secrets
import socket
import subprocess
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from urllib.parse import parse_qs, urlsplit

import pytest
from minio import Minio, MinioAdmin
from minio.credentials import StaticProvider

from tests.support.live.http import Server
from tests.support.programs import program

_ROOT = "root", "root-secret"


class MinioServer:
    def __init__(self, folder):
        minio = program("minio")
        with socket.create_server(("127.0.0.1", 0)) as vacant:
            self.address = f"127.0.0.1:{vacant.getsockname()[1]}"
        self._folder = folder
        env = {
            "HOME": str(folder),
            "MINIO_ROOT_USER": _ROOT[0],
            "MINIO_ROOT_PASSWORD": _ROOT[1],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [minio, "server", folder / "data", "--address", self.address, "--quiet"]
        self._process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        self._await_ready()
        self.root = Minio(
            self.address, access_key=_ROOT[0], secret_key=_ROOT[1], secure=False, region="us-east-1"
        )
        self._admin = MinioAdmin(
            endpoint=self.address, credentials=StaticProvider(*_ROOT), secure=False
        )
        self.keys = {
            "read": self.new_keys("s3:GetObject", "s3:ListBucket"),
            "write": self.new_keys("s3:*"),
        }

    def new_keys(self, *actions):
        key_id, secret = secrets.token_hex(16), secrets.token_hex(32)  # the lengths of R2's
        statement = {"Effect": "Allow", "Action": actions, "Resource": ["arn:aws:s3:::*"]}
        policy = self._folder / "policy.json"
        policy.write_text(json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
        self._admin.user_add(key_id, secret)
        self._admin.policy_add(key_id, str(policy))
        self._admin.policy_set(key_id, user=key_id)
        return key_id, secret

    def new_bucket(self):
        self.root.make_bucket(account := secrets.token_hex(16))
        return account

    def objects(self, account, prefix=""):
        return [o.object_name for o in self.root.list_objects(account, prefix, recursive=True)]

    def close(self):
        self._process.kill()
        self._process.wait()

    def _await_ready(self):
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with (
                suppress(OSError),
                closing(http.client.HTTPConnection(self.address, timeout=9)) as c,
            ):
                c.request("GET", "/minio/health/cluster")
                if c.getresponse().status == 200:
                    return
            time.sleep(0.1)
        self.close()
        pytest.fail("minio did not start")


@dataclass(frozen=True)
class Seen:
    time: float
    method: str
    path: str
    query: dict
    headers: dict
    size: int


@dataclass
class Fault:
    """Strikes the next `times` requests of a method whose URL holds `part`."""

    method: str
    part: str
    kind: int | tuple | str  # a status, one with its code, or "cut", "trickle" or "silent"
    times: float = 1


class Proxy(Server):
    def __init__(self, minio):
        self._upstream, self._lock = minio.address, threading.Lock()
        self.seen, self.faults = [], []
        super().__init__()

    def answer(self, request):
        size = int(request.headers.get("Content-Length", 0))
        body, url = request.rfile.read(size), urlsplit(request.path)
        headers = {name.lower(): value for name, value in request.headers.items()}
        query = parse_qs(url.query, keep_blank_values=True)
        self.seen.append(Seen(time.monotonic(), request.command, url.path, query, headers, size))
        kind = self._fault_for(request)
        if isinstance(kind, int | tuple):
            status, code = kind if isinstance(kind, tuple) else (kind, "Injected")
            # Real servers quote the request, and so its key's id.
            message = f"<Message>{headers['authorization']}</Message>"
            request.reply(status, f"<Error><Code>{code}</Code>{message}</Error>".encode())
        elif kind == "silent":
            self.closed.wait()
        elif len(body) == size:
            self._forward(request, body, headers, kind)

    def _fault_for(self, request):
        with self._lock:
            for fault in self.faults:
                if fault.times and fault.method == request.command and fault.part in request.path:
                    fault.times -= 1
                    return fault.kind
        return None

    def _forward(self, request, body, headers, kind):
        # The Host header stays, since the signature covers it.
        with closing(http.client.HTTPConnection(self._upstream, timeout=60)) as upstream:
            passed = {name: value for name, value in headers.items() if name != "expect"}
            upstream.request(request.command, request.path, body, passed)
            response = upstream.getresponse()
            content = response.read()
        request.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                request.send_header(name, value)
        if response.getheader("Content-Length") is None:
            request.send_header("Content-Length", str(len(content)))
        request.end_headers()
        if kind == "cut":
            content, request.close_connection = content[: len(content) // 2], True
        while kind == "trickle" and content and not self.closed.wait(0.1):
            request.wfile.write(content[:1])
            content = content[1:]
        request.wfile.write(content)
