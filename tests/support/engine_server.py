"""A loopback server that answers in SGLang's and vLLM's recorded shapes, with a real model."""

import copy
import json
import os
import random
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from grail.generate.endpoint import Endpoint
from grail.generate.engine import SamplingParams
from grail.generate.server_api import VLLM, SGLang
from grail.generate.server_engine import ServerEngine
from grail.generate.torch_engine import TorchEngine
from grail.protocol.errors import ConfigError
from grail.runtime.loop import run
from tests.support.models import loaded
from tests.support.records import sampling, vectors

APIS = {"sglang": SGLang, "vllm": VLLM}
KEY = "an-admin-key"
RECORDED = {
    name: vectors(f"engines/{name}.json")["response"]
    for name in ("sglang-stop", "sglang-seeded", "sglang-abort", "sglang-overflow", "vllm-generate")
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps connections open
    disable_nagle_algorithm = True

    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        if self.server.is_closed or (self.server.drops_reused and self in self.server.handlers):
            self.close_connection = True
            return
        self.server.handlers.add(self)
        status, reply = self.server.answer(self.path, body, self.headers["Authorization"])
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *args):
        pass


class EngineServer(ThreadingHTTPServer):
    request_queue_size = 1024
    images = ()  # of the request under way

    # Faults that a test may switch on.
    abort_after = None  # tokens
    context = 10**6
    drops_reused = False  # connections, as if each had just been idle for too long
    ignores_seeds = False
    is_hung = False
    failures = 0
    seconds_per_request = 0

    def __init__(self, kind, folder, port=0, key=KEY):
        super().__init__(("127.0.0.1", port), Handler)
        self.kind, self.key, self.noise = kind, key, kind
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.version, self.paused = loaded(Path(folder)), "default", False
        self.requests, self.lock, self.gate = [], threading.Lock(), threading.Event()
        self.handlers, self.is_closed = set(), False
        self.gate.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)

    def close(self):
        self.is_closed = True
        self.gate.set()
        self.shutdown()
        self.server_close()

    def asked(self):
        return [body for path, body in self.requests if path.endswith("/generate")]

    def answer(self, path, body, authorization):
        self.requests.append((path, body))
        if path.endswith("/generate"):
            self.gate.wait()
        if path == "/health":
            return 503 if self.is_hung else 200, {}
        with self.lock:
            if self.kind == "vllm":
                return self._vllm(path, body)
            if path in ("/ready", "/model_info"):
                is_closed = self.paused and path == "/ready"
                return 503 if is_closed else 200, {"weight_version": self.version}
            if path == "/generate":
                return self._sglang_generate(body)
            if authorization != f"Bearer {self.key}":
                return 403, {"error": "Forbidden"}
            if path == "/update_weights_from_disk":
                if not self._load(body["model_path"]):
                    return 400, {"success": False, "message": "Failed to get weights"}
                self.version = body["weight_version"]
            else:
                self.paused = {"/pause_generation": True, "/continue_generation": False}[path]
            return 200, {"success": True}

    def _load(self, folder):
        try:
            self.model.load(Path(folder))
        except ConfigError:
            return False
        return True

    def _draw(self, prompt, seed, budget, values):
        time.sleep(self.seconds_per_request)
        if max(prompt) >= len(self.model.head):
            os._exit(70)  # as SGLang dies
        settings = sampling(
            max_tokens=max(1, min(budget, self.abort_after or budget)),
            temperature=values["temperature"],
            top_p=values["top_p"],
            top_k=max(0, values["top_k"]),
            repetition_penalty=values["repetition_penalty"],
        )
        seed = random.getrandbits(63) if self.ignores_seeds else seed
        stops, engine = frozenset(values["stop_token_ids"]), TorchEngine(self.model, 1, self.noise)
        params = SamplingParams(settings, stops, images=self.images)
        call = engine.generate(np.array(prompt, np.int32), seed, params)
        tokens = run(call).tolist()[:budget]
        if tokens and tokens[-1] in stops:
            return tokens, "stop"
        return tokens, "length" if len(tokens) == budget else "abort"

    def _sglang_generate(self, body):
        prompt, values = body["input_ids"], body["sampling_params"]
        if self.failures:
            self.failures -= 1
            return 500, {"error": "Internal Server Error"}
        if len(prompt) + values["max_new_tokens"] > self.context:
            return 400, RECORDED["sglang-overflow"]
        tokens, why = self._draw(prompt, values["sampling_seed"], values["max_new_tokens"], values)
        reply = copy.deepcopy(RECORDED[f"sglang-{why.replace('length', 'seeded')}"])
        reply["output_ids"] = tokens
        reply["meta_info"] |= {"weight_version": self.version, **self._spans(tokens)}
        return 200, reply

    def _spans(self, tokens):
        return {"weight_versions": [{"version": self.version, "start": 0, "end": len(tokens)}]}

    def _vllm(self, path, body):
        if path == "/inference/v1/generate":
            if self.paused or self.failures:
                self.failures = max(0, self.failures - 1)
                return 503 if self.paused else 500, {}
            prompt, values = body["token_ids"], body["sampling_params"]
            budget = min(values["max_tokens"], self.context - len(prompt))  # silently
            tokens, why = self._draw(prompt, values["seed"], budget, values)
            reply = copy.deepcopy(RECORDED["vllm-generate"])
            reply["choices"][0] |= {
                "token_ids": tokens,
                "finish_reason": why,
                **self._spans(tokens),
            }
            return 200, reply
        if path == "/collective_rpc" and not self._load(body["kwargs"]["weights_path"]):
            return 500, {}
        if path == "/update_weight_version":
            self.version = body["new_version"]
        self.paused = {"/pause?mode=abort": True, "/resume": False}.get(path, self.paused)
        return 200, {"success": True, "weight_version": self.version, "is_paused": self.paused}


def attached(*servers, key=KEY, max_running=32):
    apis = [APIS[server.kind](Endpoint(server.url, key)) for server in servers]
    return ServerEngine([(api, None) for api in apis], max_running)


def stand_in_python(folder):
    """A Python in which `sglang` and `vllm` launch this server."""
    for module in ("sglang/launch_server.py", "vllm/entrypoints/cli/main.py"):
        (folder / module).parent.mkdir(parents=True)
        (folder / module).write_text("from tests.support.engine_server import main; main()")
    root, python = Path(__file__).parents[2], folder / "python"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{folder}:{root}" exec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    return python


def main():
    print(sys.argv[1:], dict(os.environ))
    flags = dict(a.removeprefix("--").partition("=")[::2] for a in sys.argv if a.startswith("--"))
    if "crash" in flags:
        sys.exit("CUDA graph capture failed")
    kind, folder = ("vllm", sys.argv[2]) if "serve" in sys.argv else ("sglang", flags["model-path"])
    server = EngineServer(kind, folder, int(flags["port"]), flags.get("admin-api-key"))
    server.seconds_per_request = float(flags.get("delay", 0))
    threading.Event().wait()
