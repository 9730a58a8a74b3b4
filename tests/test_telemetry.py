"""What reaches an OTLP collector under the standard variables, read with OpenTelemetry's own protobuf classes."""

from __future__ import annotations

import contextlib
import dataclasses
import gzip
import json
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from collections.abc import Iterator
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

STEP = """
    import dataclasses, json, torch, stoker
    compiled = stoker.compile(lambda x: (x + 1).relu(), background=False)
    for _ in range(3):
        assert compiled(torch.ones(4)).tolist() == [2] * 4
    stoker.wait()
    print(json.dumps({"stats": dataclasses.asdict(stoker.stats())}))
"""


@dataclasses.dataclass
class Collector:
    endpoint: str = ""
    # By path. The others are answered with 200.
    statuses: dict[str, int] = dataclasses.field(default_factory=dict)
    requests: list[tuple[str, Message, bytes]] = dataclasses.field(default_factory=list)

    def bodies(self, signal: str) -> list[bytes]:
        return [body for path, _, body in self.requests if path.endswith(f"/v1/{signal}")]

    def batches(self) -> list[Any]:
        requests = map(ExportTraceServiceRequest.FromString, self.bodies("traces"))
        return [batch for request in requests for batch in request.resource_spans]

    def span_names(self) -> set[str]:
        return {span.name for batch in self.batches() for scope in batch.scope_spans for span in scope.spans}

    def metrics(self) -> dict[str, Any]:
        [batch] = ExportMetricsServiceRequest.FromString(self.bodies("metrics")[-1]).resource_metrics
        return {metric.name: metric for scope in batch.scope_metrics for metric in scope.metrics}


@contextlib.contextmanager
def collecting(tls: ssl.SSLContext | None = None) -> Iterator[Collector]:
    collector = Collector()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            collector.requests.append((self.path, self.headers, body))
            self.send_response(collector.statuses.get(self.path, 200))
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        collector.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield collector
        finally:
            server.shutdown()


@pytest.fixture
def collector() -> Iterator[Collector]:
    with collecting() as running:
        yield running


def diagnosis(environment: dict[str, str]) -> tuple[str, str]:
    command = [sys.executable, "-m", "stoker._cli", "doctor", "--json"]
    checks = json.loads(subprocess.run(command, env=environment, capture_output=True, check=False).stdout)
    [check] = [check for check in checks if check["subject"] == "collector"]
    return check["status"], check["finding"]


def test_the_metrics_are_the_counters_of_stats(quick, collector):
    report = quick.run(STEP, OTEL_EXPORTER_OTLP_ENDPOINT=collector.endpoint)
    metrics = collector.metrics()
    sums = {name: metric.sum for name, metric in metrics.items() if metric.HasField("sum")}
    counts = {name.removeprefix("stoker."): total.data_points[0].as_int for name, total in sums.items()}
    assert counts == report["stats"] and counts["calls_compiled"] == 3
    assert all(total.is_monotonic for total in sums.values())
    gauges = {name: metric.gauge.data_points[0].as_int for name, metric in metrics.items() if name not in sums}
    assert gauges == {"stoker.compiles_in_flight": 0, "stoker.builds_waiting": 0}


@pytest.mark.skipif(not shutil.which("valkey-server"), reason="needs valkey-server on PATH")
def test_a_workers_metrics_count_what_it_built(quick, collector):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    fleet = {"STOKER_QUEUE_URL": f"redis://127.0.0.1:{port}", "STOKER_SECRET": "0123456789abcdef"}
    environment = quick.environment | fleet | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint}
    server = ["valkey-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with contextlib.ExitStack() as running:
        for command in server, [sys.executable, "-m", "stoker._cli", "worker"]:
            started = subprocess.Popen(command, cwd=quick.folder, env=environment, stdout=subprocess.PIPE, text=True)
            running.callback(running.enter_context(started).terminate)
            assert any("ready" in line.lower() for line in started.stdout)
        built = quick.run(STEP, **fleet)["stats"]["remote_builds"]
    metrics = collector.metrics()
    assert metrics.keys() == {"stoker.worker.kernels", "stoker.worker.set_aside", "stoker.worker.backlog"}
    assert metrics["stoker.worker.kernels"].sum.data_points[0].as_int == built > 0
    assert metrics["stoker.worker.set_aside"].sum.data_points[0].as_int == 0


def test_paths_headers_compression_and_attributes_follow_the_variables(quick, collector):
    report = quick.run(
        STEP,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"{collector.endpoint}/base/",
        OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"{collector.endpoint}/own",
        OTEL_EXPORTER_OTLP_HEADERS="Authorization=Basic%20YQ==",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_EXPORTER_OTLP_TIMEOUT="0",
        OTEL_RESOURCE_ATTRIBUTES="peer.service.name=other, service.version = 7,team=a%2Cb",
    )
    seen = {(path, headers["Authorization"], headers["Content-Encoding"]) for path, headers, _ in collector.requests}
    assert seen == {("/base/v1/traces", "Basic YQ==", "gzip"), ("/own", "Basic YQ==", "gzip")}
    attributes = {pair.key: pair.value.string_value for pair in collector.batches()[0].resource.attributes}
    assert [attributes[key] for key in ("service.name", "service.version", "team")] == ["stoker", "7", "a,b"]
    assert report["stderr"] == ""


def test_a_sampler_can_turn_spans_off_and_a_collector_may_take_no_metrics(quick, collector):
    collector.statuses["/v1/metrics"] = 404
    report = quick.run(STEP, OTEL_EXPORTER_OTLP_ENDPOINT=collector.endpoint, OTEL_TRACES_SAMPLER="always_off")
    assert (collector.span_names(), report["stderr"]) == (set(), "") and collector.bodies("metrics")


def test_grpc_for_one_signal_costs_one_warning_and_spares_the_other(quick, collector):
    report = quick.run(STEP, OTEL_EXPORTER_OTLP_ENDPOINT=collector.endpoint, OTEL_EXPORTER_OTLP_METRICS_PROTOCOL="grpc")
    assert report["stderr"].count("StokerWarning") == 1 and "http/protobuf" in report["stderr"]
    assert "compile" in collector.span_names() and not collector.bodies("metrics")


def test_a_refusal_is_reported_once_and_by_the_doctor_without_the_password(quick, collector):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint.replace("//", "//user:hunter2@")}
    assert diagnosis(quick.environment | variables) == ("ok", f"{collector.endpoint} takes spans")
    collector.statuses |= {"/v1/traces": 401, "/v1/metrics": 401}
    finding = f"the collector at {collector.endpoint} answers 401 Unauthorized"
    assert diagnosis(quick.environment | variables) == ("problem", finding)
    warnings = quick.run(STEP, **variables)["stderr"]
    assert warnings.count(finding) == 1 and "hunter2" not in warnings


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on PATH")
def test_https_needs_a_trusted_certificate_and_can_show_its_own(quick):
    for name in "server", "client":
        command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name}
            -keyout {name}.key -out {name}.pem -addext subjectAltName=IP:127.0.0.1
            -addext basicConstraints=critical,CA:FALSE"""
        subprocess.run(command.split(), cwd=quick.folder, capture_output=True, check=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=quick.folder / "client.pem")
    tls.load_cert_chain(quick.folder / "server.pem", quick.folder / "server.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    own = {"OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": "client.pem", "OTEL_EXPORTER_OTLP_CLIENT_KEY": "client.key"}
    for variable in "OTEL_EXPORTER_OTLP_CERTIFICATE", "SSL_CERT_FILE":
        for trusted in "server.pem", "client.pem":
            with collecting(tls) as collector:
                report = quick.run(STEP, OTEL_EXPORTER_OTLP_ENDPOINT=collector.endpoint, **own, **{variable: trusted})
            if trusted == "server.pem":
                assert "compile" in collector.span_names() and report["stderr"] == ""
            else:
                assert not collector.requests and "invalid peer certificate" in report["stderr"]


def test_http_needs_no_certificates_on_the_machine(quick, collector):
    quick.run(STEP, OTEL_EXPORTER_OTLP_ENDPOINT=collector.endpoint, SSL_CERT_FILE="/dev/null", SSL_CERT_DIR="")
    assert "compile" in collector.span_names()
