"""Starts Valkey, Jaeger and two workers on loopback, without containers, and runs until Ctrl-C."""

import argparse
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

HOST = "127.0.0.1"
STOKER = [sys.executable, "-m", "stoker._cli"]
# Jaeger opens all of these, and on every interface unless it is told otherwise.
UNUSED_JAEGER_LISTENERS = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "query.grpc-server.host-port",
    *(f"processor.{kind}.server-host-port" for kind in ("jaeger-binary", "jaeger-compact", "zipkin-compact")),
]


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(command: list[str], **keywords: Any) -> Iterator[subprocess.Popen[str]]:
    # With a session of its own it misses Ctrl-C, so the workers can end before their queue does.
    with subprocess.Popen(command, text=True, start_new_session=True, **keywords) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def serving(program: str, arguments: list[str], port: int, settings: str = "") -> Iterator[None]:
    if not shutil.which(program):
        raise SystemExit(f"{program} is not on PATH. conda-forge has valkey-server and jaeger.")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running([program, *arguments], stdin=subprocess.PIPE, **quiet) as process:
        assert process.stdin
        with process.stdin:
            process.stdin.write(settings)
        while process.poll() is None:
            with suppress(ConnectionError), socket.create_connection((HOST, port)):
                break
            time.sleep(0.05)
        else:
            raise SystemExit(f"{program} exited with status {process.returncode}. Is one of its ports taken?")
        yield


def as_tags(attributes: Iterable[Any]) -> dict[str, str]:
    return {pair.key: str(getattr(pair.value, pair.value.WhichOneof("value"))) for pair in attributes}


def as_zipkin(span: Span, service: str) -> dict[str, Any]:
    failure = {"error": span.status.message} if span.status.code == Status.STATUS_CODE_ERROR else {}
    return {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parentId": span.parent_span_id.hex() or None,
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        "localEndpoint": {"serviceName": service, "ipv4": HOST},
        "tags": as_tags(span.attributes) | failure,
        "annotations": [
            {
                "timestamp": event.time_unix_nano // 1000,
                "value": json.dumps({"event": event.name} | as_tags(event.attributes)),
            }
            for event in span.events
        ],
    }


@contextmanager
def relaying(zipkin_port: int) -> Iterator[int]:
    """The Jaeger that conda-forge has is older than OTLP, so this takes OTLP and gives it Zipkin's format."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans = []
            for source in request.resource_spans:
                service = as_tags(source.resource.attributes)["service.name"]
                spans += [as_zipkin(span, service) for scope in source.scope_spans for span in scope.spans]
            url, headers = f"http://{HOST}:{zipkin_port}/api/v2/spans", {"Content-Type": "application/json"}
            urllib.request.urlopen(urllib.request.Request(url, json.dumps(spans).encode(), headers)).close()
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_request(self, *_: Any) -> None:
            """Only errors are worth a line."""

    with ThreadingHTTPServer((HOST, 0), Relay) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)

    queue, zipkin, page, password = free_port(), free_port(), free_port(), secrets.token_hex(16)
    listeners = {name: 0 for name in UNUSED_JAEGER_LISTENERS}
    listeners |= {"collector.grpc-server.host-port": free_port(), "collector.zipkin.host-port": zipkin}
    listeners |= {"query.http-server.host-port": page, "query.grpc-server.host-port": free_port()}
    with suppress(KeyboardInterrupt), ExitStack() as fleet:
        # On standard input the password stays out of the list of processes.
        valkey = f'bind {HOST}\nport {queue}\nsave ""\nrequirepass {password}\n'
        fleet.enter_context(serving("valkey-server", ["-"], queue, valkey))
        flags = [f"--{name}={HOST}:{port}" for name, port in listeners.items()]
        fleet.enter_context(serving("jaeger-all-in-one", flags, page))
        settings = {
            "STOKER_QUEUE_URL": f"redis://:{password}@{HOST}:{queue}",
            "STOKER_SECRET": secrets.token_hex(32),
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{fleet.enter_context(relaying(zipkin))}",
            "OTEL_METRICS_EXPORTER": "none",
        }
        for _ in range(workers):
            environment = os.environ | settings
            worker = fleet.enter_context(running([*STOKER, "worker"], env=environment, stdout=subprocess.PIPE))
            if not (worker.stdout and worker.stdout.readline().startswith("ready")):
                raise SystemExit("a worker could not start")
        print("# Paste these into the shell that trains:")
        print(*(f"export {name}={value}" for name, value in settings.items()), sep="\n")
        print(f"# Ctrl-C stops the fleet. Jaeger is at http://{HOST}:{page}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
