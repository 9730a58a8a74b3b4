"""One compile is one trace. Spans are read with OpenTelemetry's own protobuf classes."""

import json
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

STAGES = {"compile", "cache.lookup", "trace", "guards", "codegen", "build", "cache.store", "install"}
JAEGER_LISTENERS = """admin.http.host-port collector.grpc-server.host-port collector.http-server.host-port
    collector.zipkin.host-port http-server.host-port processor.jaeger-binary.server-host-port
    processor.jaeger-compact.server-host-port processor.zipkin-compact.server-host-port
    query.grpc-server.host-port query.http-server.host-port""".split()


def text_values(attributes):
    return {pair.key: str(getattr(pair.value, pair.value.WhichOneof("value"))) for pair in attributes}


def as_zipkin(request):
    return [
        {
            "traceId": span.trace_id.hex(),
            "id": span.span_id.hex(),
            **({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {}),
            "name": span.name,
            "timestamp": span.start_time_unix_nano // 1000,
            "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
            "localEndpoint": {
                "serviceName": text_values(batch.resource.attributes)["service.name"],
                "ipv4": "127.0.0.1",
            },
            "tags": text_values(span.attributes),
        }
        for batch in request.resource_spans
        for scope in batch.scope_spans
        for span in scope.spans
    ]


@pytest.fixture
def collector():
    """The spans received so far, and the environment that sends them here."""
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                spans.extend(as_zipkin(ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield spans, {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


def the_compile(spans):
    [root] = [span for span in spans if span["name"] == "compile"]
    family = [span for span in spans if span["traceId"] == root["traceId"]]
    assert {span["parentId"] for span in family if span is not root} <= {span["id"] for span in family}
    return root, family


def test_a_compile_is_one_tree_and_a_restart_shows_the_hit(lab, collector):
    spans, export = collector
    lab.job(**export)
    root, family = the_compile(spans)
    assert {span["name"] for span in family} >= STAGES
    assert root["localEndpoint"]["serviceName"] == "stoker" and root["tags"]["code.function.name"]
    assert len(spans) < 200, "steps must not make spans"
    spans.clear()
    lab.job(**export)
    names = {span["name"] for span in the_compile(spans)[1]}
    assert "cache.lookup" in names and not names & {"trace", "build"}


def test_a_workers_spans_join_the_trainers_trace(lab, collector):
    spans, export = collector
    _, fleet = lab.queue()
    worker = lab.worker(**fleet, **export)
    lab.job(**fleet, **export)
    worker.terminate()
    assert worker.wait(60) == 0
    builders = {span["localEndpoint"]["serviceName"] for span in the_compile(spans)[1] if span["name"] == "build"}
    assert "stoker-worker" in builders


def test_jaeger_shows_the_trace(lab, collector):
    """Jaeger took up OTLP in 1.35. conda-forge has 1.31, so the spans are relayed to its Zipkin port."""
    spans, export = collector
    ports = {flag: lab.free_port() for flag in JAEGER_LISTENERS}
    lab.start(lab.program("jaeger-all-in-one"), *(f"--{flag}=127.0.0.1:{port}" for flag, port in ports.items()))
    intake, query = ports["collector.zipkin.host-port"], ports["query.http-server.host-port"]
    lab.job(**export)
    lab.await_port(intake)
    lab.await_port(query)
    body, headers = json.dumps(spans).encode(), {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{intake}/api/v2/spans", body, headers)).close()
    time.sleep(1)
    with urllib.request.urlopen(f"http://127.0.0.1:{query}/api/traces?service=stoker&operation=compile") as reply:
        [trace] = json.load(reply)["data"]
    assert {span["operationName"] for span in trace["spans"]} >= STAGES
    assert not any(span["warnings"] for span in trace["spans"])
