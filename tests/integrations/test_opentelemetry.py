import asyncio
import contextlib
import gc
import http.server
import logging
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from diagnostics import (
    DiagnosticContext,
    DiagnosticOptions,
    Level,
    Location,
    Rule,
    add_observer,
    counters,
    diagnose_call,
    record_pass,
    report,
)
from tests.support import needs

trace = needs.require_module("opentelemetry.trace")
sdk_trace = needs.require_module("opentelemetry.sdk.trace")
sdk_metrics = needs.require_module("opentelemetry.sdk.metrics")
span_export = needs.require_module("opentelemetry.sdk.trace.export")
metric_export = needs.require_module("opentelemetry.sdk.metrics.export")
in_memory = needs.require_module("opentelemetry.sdk.trace.export.in_memory_span_exporter")
integration = needs.require_module("diagnostics.integrations.opentelemetry")

SLOW = Rule("EX002", "slow-op", "{op} is slow.")
CALL = Rule("EX100", "call", "A call.")


class Telemetry:
    """The real SDK, with in-memory exporters."""

    def __init__(self):
        self._spans = in_memory.InMemorySpanExporter()
        self._metrics = metric_export.InMemoryMetricReader()
        self.tracers = sdk_trace.TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(span_export.SimpleSpanProcessor(self._spans))
        meters = sdk_metrics.MeterProvider([self._metrics], shutdown_on_exit=False)
        self.observer = integration.OpenTelemetryObserver(
            tracer_provider=self.tracers, meter_provider=meters
        )
        self.host_span = self.tracers.get_tracer("host").start_as_current_span

    def create_context(self, **options):
        options = DiagnosticOptions(**options)
        return DiagnosticContext("tool", "1.0", options, observers=[self.observer])

    def get_spans(self):
        return self._spans.get_finished_spans()

    def get_span(self, name):
        (matching_span,) = (span for span in self.get_spans() if span.name == name)
        return matching_span

    def get_span_paths(self):
        """Return the path from the root of each span, as a tracing backend would display it."""
        by_id = {span.context.span_id: span for span in self.get_spans()}

        def get_path(span):
            return (
                f"{get_path(by_id[span.parent.span_id])}/{span.name}" if span.parent else span.name
            )

        return sorted(map(get_path, self.get_spans()))

    def get_metric_sums(self):
        (scope,) = self._metrics.get_metrics_data().resource_metrics[0].scope_metrics
        return {
            (metric.name, *point.attributes.values()): point.value
            for metric in scope.metrics
            for point in metric.data.data_points
        }


@pytest.fixture
def otel(caplog):
    telemetry = Telemetry()
    yield telemetry
    assert trace.get_current_span() is trace.INVALID_SPAN
    assert not telemetry.observer._open_spans
    assert not caplog.get_records("call")  # The SDK logs each misuse.


def test_pass_spans_and_host_spans_nest(otel):
    with otel.host_span("request") as request, otel.create_context():
        with record_pass("export"):
            with record_pass("fold"):
                pass
            with otel.host_span("cache"), record_pass("lower"):
                pass
        assert trace.get_current_span() is request
    assert otel.get_span_paths() == [
        "request",
        "request/export",
        "request/export/cache",
        "request/export/cache/lower",
        "request/export/fold",
    ]


def test_span_has_the_status_counters_and_location_of_its_pass(otel):
    graph = ["a"]
    with otel.create_context(verbosity_level=logging.DEBUG), record_pass("fold", ir=graph.__repr__):
        graph.clear()
        counters.add_stat_value("folded", 2)
    span = otel.get_span("fold")
    assert span.attributes["diagnostics.status"] == "ok"
    assert span.attributes["diagnostics.ir_changed"] is True
    assert span.attributes["diagnostics.counter.folded"] == 2
    assert span.attributes["code.file.path"] == __file__
    assert (span.status.status_code.name, span.events) == ("UNSET", ())


def test_a_diagnostic_is_an_event_of_its_pass(otel):
    with otel.create_context(warnings_as_errors=True), record_pass("export"), record_pass("lower"):
        report(SLOW, op="Gelu", location=Location("model.py", 12, logical_name="n1"))
    (event,) = otel.get_span("lower").events
    assert (event.name, dict(event.attributes)) == (
        "slow-op",
        {
            "diagnostics.rule": "EX002",
            "diagnostics.level": "error",
            "diagnostics.message": "Gelu is slow.",
            "diagnostics.pass": "export/lower",
            "diagnostics.node": "n1",
            "code.file.path": "model.py",
            "code.line.number": 12,
        },
    )


def test_diagnostic_outside_any_pass_is_exported(otel):
    with add_observer(otel.observer):
        with otel.host_span("request"):
            report(SLOW, op="Gelu")
        report(SLOW, op="Relu")
    assert [(span.name, len(span.events)) for span in otel.get_spans()] == [
        ("request", 1),
        ("slow-op", 1),
    ]


@pytest.mark.parametrize(("is_handled", "level"), [(True, "warning"), (False, "error")])
def test_exception_fails_each_span_that_it_leaves_and_is_one_event(otel, is_handled, level):
    handler = contextlib.suppress(KeyError) if is_handled else contextlib.nullcontext()
    with contextlib.suppress(KeyError), otel.create_context(), record_pass("export"), handler:
        with record_pass("lower"), record_pass("node"):
            raise KeyError("Gelu")
    failed = [span.name for span in otel.get_spans() if not span.status.is_ok]
    assert failed == ["node", "lower"] + ["export"] * (not is_handled)
    assert otel.get_span("node").status.description.startswith("KeyError: 'Gelu'")
    (event,) = (event for span in otel.get_spans() for event in span.events)
    assert event.attributes["diagnostics.level"] == level
    assert event.attributes["diagnostics.pass"] == "export/lower/node"
    event_fields = (
        event.name,
        event.attributes["exception.type"],
        event.attributes["exception.message"],
    )
    assert event_fields == ("exception", "KeyError", "'Gelu'")
    error_types = {span.name: span.attributes.get("error.type") for span in otel.get_spans()}
    assert error_types == {"export": None} | dict.fromkeys(failed, "KeyError")


def test_error_type_of_a_span_without_an_exception_is_its_rule(otel):
    program = ["valid"]
    with otel.create_context(), record_pass("prune", verify=lambda: program[0]):
        program.clear()
    assert otel.get_span("prune").attributes["error.type"] == "broken-ir"


def test_interleaved_tasks_have_separate_spans(otel):
    @diagnose_call(CALL)
    async def lower(name):
        await asyncio.sleep(0)
        with otel.host_span(f"io-{name}"), record_pass(name):
            await asyncio.sleep(0)

    async def handle_request(name):
        with otel.host_span(f"request-{name}"):
            await lower(name)

    async def run_requests():
        with record_pass("batch"):
            await asyncio.gather(handle_request("a"), handle_request("b"))

    with otel.create_context():
        asyncio.run(run_requests())
    name = next(span.name for span in otel.get_spans() if span.name.endswith("lower"))
    assert [path for path in otel.get_span_paths() if path.endswith(("/a", "/b"))] == [
        f"batch/request-a/{name}/io-a/a",
        f"batch/request-b/{name}/io-b/b",
    ]


@diagnose_call(CALL)
def walk_nodes(name):
    with record_pass(name):
        yield
        with record_pass(f"in-{name}"):
            pass


@diagnose_call(CALL)
async def stream_chunks():
    yield
    with record_pass("chunk"):
        pass


def test_suspended_generator_is_not_the_parent_of_consumer_spans(otel):
    with otel.create_context(), otel.host_span("request") as request:
        first, second = walk_nodes("a"), walk_nodes("b")
        next(first), next(second)
        assert trace.get_current_span() is request
        with record_pass("consume"):
            list(first)
        second.close()
    assert otel.get_span_paths() == [
        "request",
        "request/consume",
        "request/walk_nodes",
        "request/walk_nodes",
        "request/walk_nodes/a",
        "request/walk_nodes/a/in-a",
        "request/walk_nodes/b",
    ]
    assert otel.get_span("b").attributes["diagnostics.status"] == "interrupted"


def test_suspended_async_generator_is_not_the_parent_of_consumer_spans(otel):
    async def consume():
        async for _ in stream_chunks():
            with otel.host_span("use"):
                pass

    with otel.create_context():
        asyncio.run(consume())
    assert otel.get_span_paths() == ["stream_chunks", "stream_chunks/chunk", "use"]


def test_passes_that_end_out_of_order_restore_the_host_span(otel):
    with otel.create_context(), otel.host_span("request") as request:
        outer, inner = record_pass("outer"), record_pass("inner")
        outer.__enter__(), inner.__enter__()
        outer.__exit__(None, None, None)
        assert trace.get_current_span().name == "inner"
        inner.__exit__(None, None, None)
        assert trace.get_current_span() is request


@pytest.mark.parametrize("has_context", [True, False])
def test_parent_of_a_sampled_pass_is_its_nearest_sampled_ancestor(otel, has_context):
    context = DiagnosticContext("tool", "1.0") if has_context else contextlib.nullcontext()
    with add_observer(otel.observer, sample_rate=0.5), context, otel.host_span("request"):
        for index in range(300):
            with record_pass(f"a{index}"), record_pass(f"b{index}"), record_pass(f"c{index}"):
                pass
    sampled_subsets = set()
    names = {span.name for span in otel.get_spans()}
    for path in otel.get_span_paths()[1:]:
        request, *passes = path.split("/")
        letter, index = passes[-1][0], passes[-1][1:]
        expected = [
            prefix + index for prefix in "abc" if prefix <= letter and prefix + index in names
        ]
        assert (request, passes) == ("request", expected)
        sampled_subsets.add("".join(name[0] for name in passes))
    assert sampled_subsets == {"a", "b", "c", "ab", "ac", "bc", "abc"}


def test_unsampled_trace_has_no_spans(otel):
    unsampled = trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=True))
    with trace.use_span(unsampled), otel.create_context():
        report(SLOW, op="Relu")
        with record_pass("lower"):
            report(SLOW, op="Gelu")
    assert otel.get_spans() == ()


def test_span_is_freed_when_its_pass_ends(otel):
    def count_pass_spans():
        return sum(isinstance(value, integration._PassSpan) for value in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = count_pass_spans()
        with otel.create_context(), record_pass("outer"), record_pass("inner"):
            assert count_pass_spans() == before + 2
        assert count_pass_spans() == before
    finally:
        gc.enable()


def test_metric_sums_match_the_log_for_any_counter_name(otel):
    with otel.create_context():
        for name, value in ("nodes", 5), ("nodes", -2), ("Nodes", 7), ("2 ops", 1), ("2:ops", 4):
            counters.add_stat_value(name, value)
        counters.log_api_usage_once("test_opentelemetry")
    assert otel.get_metric_sums() == {
        ("nodes",): 3,
        ("nodes", "Nodes"): 7,
        ("counter_2_ops", "2 ops"): 1,
        ("counter_2_ops", "2:ops"): 4,
        ("diagnostics.api_used", "test_opentelemetry"): 1,
    }


def test_observer_does_not_change_the_log(otel):
    def record_results(context):
        graph = ["a"]
        with context, record_pass("drop", ir=graph.__repr__, verify=lambda: graph[0]):
            graph.clear()
            report(SLOW, op="Gelu", level=Level.NOTE)
        run = context.sarif()
        return run.results, run.invocations[0].tool_execution_notifications

    contexts = otel.create_context(), DiagnosticContext("tool", "1.0")
    observed, unobserved = map(record_results, contexts)
    assert observed == unobserved
    assert [event.name for event in otel.get_span("drop").events] == ["slow-op", "broken-ir"]


@pytest.fixture
def collector(monkeypatch):
    """A receiver of OTLP over HTTP, on loopback."""
    traces = needs.require_module("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    metrics = needs.require_module("opentelemetry.proto.collector.metrics.v1.metrics_service_pb2")
    received = SimpleNamespace(spans={}, metrics={})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                (resource,) = traces.ExportTraceServiceRequest.FromString(body).resource_spans
                received.spans |= {
                    span.name: span for scope in resource.scope_spans for span in scope.spans
                }
            else:
                (resource,) = metrics.ExportMetricsServiceRequest.FromString(body).resource_metrics
                received.metrics |= {
                    metric.name: metric
                    for scope in resource.scope_metrics
                    for metric in scope.metrics
                }
            self.send_response(200)
            self.end_headers()

    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        received.url = f"http://127.0.0.1:{server.server_port}"
        yield received
        server.shutdown()


def test_the_example_reaches_a_collector_over_otlp(collector):
    example = needs.ROOT / "examples" / "opentelemetry_spans.py"
    subprocess.run([sys.executable, example, "--otlp", collector.url], check=True, timeout=60)
    spans = collector.spans
    names = {span.span_id: name for name, span in spans.items()}
    assert {name: names.get(span.parent_span_id) for name, span in spans.items()} == {
        "POST /compile": None,
        "compile": "POST /compile",
        "fold": "compile",
        "lower": "compile",
    }
    assert [event.name for event in spans["lower"].events] == ["slow-op"]
    assert collector.metrics["nodes.folded"].sum.data_points[0].as_int == 2
    assert collector.metrics["diagnostics.api_used"].sum.data_points[0].as_int == 1


def test_lone_surrogates_do_not_fail_the_export(otel, collector):
    otlp = needs.require_module("opentelemetry.exporter.otlp.proto.http.trace_exporter")
    with otel.create_context(), record_pass("\udc80"):
        report(SLOW, op="\ud800" * 10**6)
        counters.add_stat_value("\ud800", 2**70)
    otlp.OTLPSpanExporter(f"{collector.url}/v1/traces").export(otel.get_spans())
    (event,) = collector.spans["\\udc80"].events
    assert 4096 < event.ByteSize() < 30_000


def test_exported_text_is_redacted():
    telemetry, url = Telemetry(), "https://user:hunter2secret@example.com/model"
    with contextlib.suppress(OSError), telemetry.create_context():
        with record_pass(f"fetch {url}"):
            report(SLOW, op=url)
            raise OSError(url)
    exported = "".join(span.to_json() for span in telemetry.get_spans())
    assert "user:<hidden>@example.com" in exported
    assert "hunter2secret" not in exported


def test_suppression_after_the_report_adds_an_event():
    telemetry = Telemetry()
    with telemetry.create_context(), record_pass("lower"):
        report(SLOW, op="Gelu").suppress()
    events = telemetry.get_span("lower").events
    for key in "diagnostics.updated", "diagnostics.suppressed":
        assert [event.attributes.get(key) for event in events] == [None, True]
