"""transformers.js with its default settings, in a page of headless Chromium.

    with Page() as page:
        text = page.run(folder, "chat", "What is the capital of France?", 8, dtype="q4", device="webgpu")
        with page.load(folder, "embedding") as embed:
            embed(["A sentence."])  # `page.ms` is then the time that this took

web/tasks.mjs has the tasks. A page that is not cross-origin isolated, as this one, runs wasm on one thread.
"""

import contextlib
import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from support import require
from support.browser import FLAGS, TYPES, WebError, chromium
from support.consumers import node_packages

PATIENCE = 400  # seconds for one command. WebGPU runs on a software adapter
WEB = Path(__file__).with_name("web")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.find(unquote(self.path))
        if path is None or not path.is_file():
            self.send_error(404)
            return
        self.server.fetched.append(path)
        self._start(TYPES.get(path.suffix, "application/octet-stream"), path.stat().st_size)
        with path.open("rb") as file, contextlib.suppress(ConnectionError):  # the library may want only the headers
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
        if self.path.startswith("/folders/"):
            self.send_header("Cache-Control", "no-store")
        self.end_headers()

    def log_message(self, *_):
        pass


class Page(contextlib.AbstractContextManager):
    def __init__(self):
        require(chromium(), "Chromium")
        self._roots = {"/modules/": Path(node_packages(), "node_modules"), "/": WEB}
        self.ms = None  # of the last command, as the page has timed it
        self.token_ms = []  # from its start to each token that it generated
        with contextlib.ExitStack() as stack:
            self._server = server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
            server.requests, server.answers, server.fetched, server.find = queue.Queue(), queue.Queue(), [], self._find
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(server.requests.put, None)

            profile = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._log = Path(profile, "chromium.log")
            words = [chromium(), *FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={profile}"]
            with self._log.open("w") as log:
                words.append(f"http://127.0.0.1:{server.server_port}/page.html")
                self._process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
            stack.callback(self._stop)
            self._answer()
            self._cleanup = stack.pop_all()

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def opened(self):
        """The names of the model files that the last `load` fetched."""
        return sorted({path.name for path in self._server.fetched if path.suffix == ".onnx"})

    @property
    def has_webgpu_float16(self):
        return "shader-f16" in self._call("features")

    def address(self, folder):
        """Serve a folder, and return its address in the page."""
        prefix = f"/folders/{len(self._roots)}/model/"
        self._roots = {prefix: Path(folder)} | self._roots
        return prefix

    def run(self, folder, task, given, count=0, **options):
        with self.load(folder, task, **options) as model:
            return model(given, count)

    @contextlib.contextmanager
    def load(self, folder, task, **options):
        """A function that runs the task. `options`, such as dtype and device, go to the library. Raises WebError."""
        self._server.fetched.clear()
        name = self.address(folder).removeprefix("/folders/").removesuffix("/")
        number = self._call("load", task=task, name=name, options=options)
        yield lambda given, count=0: self._call("run", number=number, given=given, count=count)
        self._call("dispose", number=number)

    def reload(self):
        """Start afresh. wasm never gives memory back, and the library does not recover from an error."""
        self._call("reload")

    def _find(self, address):
        prefix = next((each for each in self._roots if address.startswith(each)), None)
        return None if prefix is None or ".." in address else self._roots[prefix] / address.removeprefix(prefix)

    def _call(self, command, **arguments):
        self._server.requests.put({"command": command, **arguments})
        answer = self._answer()
        if "error" in answer:
            self.reload()
            raise WebError(answer["error"])
        self.ms, self.token_ms = answer.get("ms"), answer.get("token_ms")
        return answer.get("value")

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
