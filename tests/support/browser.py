"""onnxruntime-web in headless Chromium, behind the interface of an InferenceSession.

page.html posts each answer to a server on the loopback address, and gets its next command as the response.
"""

import base64
import contextlib
import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

SCRIPTS = {"jsep": "ort.all.min.js", "native": "ort.webgpu.min.js"}
FLAGS = [
    "--headless",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--disable-gpu-watchdog",  # a software adapter can take longer than it allows
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TYPES = {".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}
PATIENCE = 120  # seconds for one command


class WebError(Exception):
    """onnxruntime-web threw."""


def chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def web_package(version):
    """The unpacked npm package of that release, if there is one."""
    folder = os.environ.get("GQA_FUSER_ORT_WEB")
    return Path(folder, version) if folder and Path(folder, version, "dist").is_dir() else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.files.get(self.path)
        if path is None:
            self.send_error(404)
            return
        self._start(TYPES.get(path.suffix, "application/octet-stream"), path.stat().st_size)
        with path.open("rb") as file:
            shutil.copyfileobj(file, self.wfile)

    def do_POST(self):
        self.server.answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if request := self.server.requests.get():
            body = json.dumps(request).encode()
            self._start("application/json", len(body))
            self.wfile.write(body)

    def _start(self, kind, length):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(length))
        if self.path.startswith("/model/"):
            self.send_header("Cache-Control", "no-store")
        self.end_headers()

    def log_message(self, *_):
        pass


class Browser(contextlib.AbstractContextManager):
    """One Chromium with one build of onnxruntime-web, which holds one model at a time."""

    def __init__(self, kernel, version):
        self.kernel, self.version = kernel, version
        self._spoiled = False
        with contextlib.ExitStack() as stack:
            self._server = server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
            server.requests, server.answers = queue.Queue(), queue.Queue()
            server.files = {f"/dist/{path.name}": path for path in (web_package(version) / "dist").iterdir()}
            server.files["/"] = Path(__file__).with_name("page.html")
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(server.requests.put, None)

            profile = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._log = Path(profile, "chromium.log")
            words = [chromium(), *FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={profile}"]
            with self._log.open("w") as log:
                words.append(f"http://127.0.0.1:{server.server_port}/")
                self._process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
            stack.callback(self._stop)
            self._answer()
            self._start()
            self._cleanup = stack.pop_all()

    def __exit__(self, *_):
        self._cleanup.close()

    def open(self, path):
        if self._spoiled:
            self.reload()
        model = onnx.load(path, load_external_data=False)
        entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        external = sorted({entry.value for entry in entries if entry.key == "location"})
        self._server.files |= {f"/model/{name}": path.parent / name for name in (path.name, *external)}
        self.call("load", model=path.name, external=external)
        return WebSession(self, model.graph)

    def reload(self):
        self.call("reload")
        self._start()

    def call(self, command, **arguments):
        self._server.requests.put({"command": command, **arguments})
        answer = self._answer()
        if "error" in answer:
            self._spoiled |= "[WebGPU] Kernel" in answer["error"]  # JSEP does not recover from these
            raise WebError(answer["error"])
        return answer.get("value")

    def _start(self):
        assert self.call("start", script=f"/dist/{SCRIPTS[self.kernel]}") == self.version
        self._spoiled = False

    def _answer(self):
        for _ in range(PATIENCE):
            with contextlib.suppress(queue.Empty):
                return self._server.answers.get(timeout=1)
            if self._process.poll() is not None:
                break
        raise RuntimeError(f"Chromium did not answer. Its log ends:\n{self._log.read_text()[-2000:]}")

    def _stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class WebSession:
    """`dispatched` counts the compute shaders of the last run, by name."""

    def __init__(self, browser, graph):
        weights = {tensor.name for tensor in graph.initializer}
        self._browser = browser
        self._inputs = [_describe(value) for value in graph.input if value.name not in weights]
        self._outputs = [_describe(value) for value in graph.output]
        self.dispatched = Counter()

    def get_inputs(self):
        return self._inputs

    def get_outputs(self):
        return self._outputs

    def run(self, names, feeds):
        result = self._browser.call("run", feeds={name: _encode(array) for name, array in feeds.items()})
        self.dispatched = Counter(result["dispatched"])
        return [_decode(**result["outputs"][name]) for name in names]


def _describe(value):
    tensor = value.type.tensor_type
    kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]
    return SimpleNamespace(name=value.name, type=f"tensor({kind})", shape=shape)


def _encode(array):
    return {"type": array.dtype.name, "dims": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


def _decode(type, dims, data):
    return np.frombuffer(base64.b64decode(data), type).reshape(dims)
