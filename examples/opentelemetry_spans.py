"""Send a small compiler's passes, diagnostics and counters to OpenTelemetry.

    python examples/opentelemetry_spans.py [--otlp http://127.0.0.1:4318]

It prints the spans and metrics. With --otlp, it sends them to that collector instead.
"""

import argparse

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from diagnostics import Rule, add_observer, counters, record_pass, report
from diagnostics.integrations.opentelemetry import OpenTelemetryObserver

SLOW = Rule("EX002", "slow-op", "{op} has no fused kernel.")


def compile_graph(ops):
    """Compile `ops`. This function needs neither OpenTelemetry nor a `DiagnosticContext`."""
    counters.log_api_usage_once("compile_graph")
    with record_pass("compile"):
        with record_pass("fold"):
            remaining_ops = [op for op in ops if op != "Identity"]
            counters.add_stat_value("nodes.folded", len(ops) - len(remaining_ops))
        with record_pass("lower"):
            for op in remaining_ops:
                if op not in ("Conv", "Relu"):
                    report(SLOW, op=op)


def create_exporters(collector_url):
    """Return span and metric exporters for `collector_url`, or for the console if it is None."""
    if collector_url is None:
        return ConsoleSpanExporter(), ConsoleMetricExporter()
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    base_url = collector_url.rstrip("/")
    return OTLPSpanExporter(f"{base_url}/v1/traces"), OTLPMetricExporter(f"{base_url}/v1/metrics")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--otlp", metavar="URL", help="URL of an OTLP/HTTP collector")
    span_exporter, metric_exporter = create_exporters(parser.parse_args().otlp)

    # A service already has these providers. They flush their buffers when the program exits.
    tracer_provider = TracerProvider()
    tracer_provider.add_span_processor(BatchSpanProcessor(span_exporter))
    meter_provider = MeterProvider([PeriodicExportingMetricReader(metric_exporter)])

    add_observer(
        OpenTelemetryObserver(tracer_provider=tracer_provider, meter_provider=meter_provider)
    )
    with tracer_provider.get_tracer("service").start_as_current_span("POST /compile"):
        compile_graph(["Conv", "Identity", "Gelu", "Identity", "Relu"])


if __name__ == "__main__":
    main()
