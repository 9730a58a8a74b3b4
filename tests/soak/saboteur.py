"""What goes wrong around the trainer: its cache is damaged, and its compilers, workers and queue die."""

from __future__ import annotations

import collections
import contextlib
import random
import secrets
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
STOKER = [sys.executable, "-m", "stoker._cli"]
QUIET: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
DYING_COMPILER = """#!/bin/sh
[ $(($$ % 23)) = 0 ] && echo "error: planted" >&2 && kill -9 $$
exec cc "$@"
"""


class Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


class Saboteur(contextlib.AbstractContextManager["Saboteur"]):
    """`environment` is the trainer's. There is a fleet only if `valkey-server` is on PATH."""

    def __init__(self, folder: Path, environment: dict[str, str], seed: int) -> None:
        self.folder, self.chance, self.done = folder, random.Random(seed), collections.Counter[str]()
        (compiler := folder / "dying-cc").write_text(DYING_COMPILER)
        compiler.chmod(0o755)
        self.collector = ThreadingHTTPServer((HOST, 0), Collector)
        threading.Thread(target=self.collector.serve_forever, daemon=True).start()
        endpoint = f"http://{HOST}:{self.collector.server_port}"
        self.environment = environment | {"CC": str(compiler), "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
        self.commands: dict[str, list[str]] = {}
        if shutil.which("valkey-server"):
            with socket.create_server((HOST, 0)) as probe:
                port = str(probe.getsockname()[1])
            self.environment |= {"STOKER_QUEUE_URL": f"redis://{HOST}:{port}", "STOKER_SECRET": secrets.token_hex()}
            self.commands["queue"] = ["valkey-server", "--bind", HOST, "--port", port, "--save", ""]
            self.commands["worker"] = [*STOKER, "worker"]
        self.servers = {name: self.start(name) for name in self.commands}

    def __exit__(self, *_: object) -> None:
        self.collector.shutdown()
        for server in self.servers.values():
            server.kill()
            server.wait()

    def start(self, name: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self.commands[name], cwd=self.folder, env=self.environment, **QUIET)

    def strike(self) -> None:
        for name, server in self.servers.items():
            if self.chance.random() < (0.02 if name == "worker" else 0.005) or server.poll() is not None:
                self.done[f"{name} restarts"] += 1
                server.kill()
                server.wait()
                self.servers[name] = self.start(name)
        if self.chance.random() < 0.01:
            command = [*STOKER, "cache", self.chance.choice(["gc", "clear"])]
            subprocess.run(command, cwd=self.folder, env=self.environment, check=False, **QUIET)
        # The trainer and the index's helper remove files too.
        with contextlib.suppress(FileNotFoundError):
            if files := [path for path in Path(self.environment["STOKER_CACHE_DIR"]).rglob("*") if path.is_file()]:
                self.damage(self.chance.choice(files))

    def damage(self, path: Path) -> None:
        with path.open("r+b") as file:
            file.seek(self.chance.randrange(path.stat().st_size + 1))
            self.chance.choice([path.unlink, file.truncate, lambda: file.write(self.chance.randbytes(3))])()
        self.done["damaged files"] += 1
