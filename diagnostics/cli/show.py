"""`diagnostics show`: print logs in the terminal, or convert them to another format.

Each renderer is imported on demand, so that JSON output imports neither rich nor Jinja2.
"""

import argparse
import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from diagnostics.cli.color import add_color_argument, get_color
from diagnostics.cli.file_arguments import STDIN, expand_arguments
from diagnostics.cli.gate import add_fail_on_argument, evaluate_gate
from diagnostics.cli.inputs import InputLog, add_input_arguments, read_inputs
from diagnostics.cli.outputs import REPORT_KINDS, require_replaceable
from diagnostics.render.json_text import render_json
from diagnostics.render.terminal.progress import Progress
from diagnostics.sarif.io import write_atomically

if TYPE_CHECKING:
    from diagnostics.render.model.report import Report

_FORMAT_BY_EXTENSION = {".html": "html", ".json": "json", ".md": "markdown"}
_PROGRESS_RESULT_THRESHOLD = 5000


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--format",
        choices=list(REPORT_KINDS),
        help="output format: concise is one line per diagnostic, github is GitHub Actions"
        " annotations, html is a self-contained page, trace is a timeline for Perfetto"
        " (default: inferred if -o has the file extension .html, .json or .md, otherwise text)",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write to FILE instead of standard output"
    )
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="show every diagnostic and pass, with full messages, IR diffs and stack traces",
    )
    add_color_argument(parser)
    add_fail_on_argument(parser)


def run(args: argparse.Namespace) -> int:
    output = None if args.output == STDIN else args.output
    args.format = args.format or _FORMAT_BY_EXTENSION.get(
        os.path.splitext(output or "")[1].lower(), "text"
    )
    names = expand_arguments(args.files, include_journals=True)
    if output is not None:
        require_replaceable(output, REPORT_KINDS[args.format], input_paths=names)

    inputs = read_inputs(names, args.max_size)
    runs = [run for log in inputs for run in log.runs]
    with Progress() as progress:
        result_count = sum(len(run.results) for run in runs)
        progress.set_status(
            f"Rendering {result_count:,} diagnostics...",
            is_long=result_count > _PROGRESS_RESULT_THRESHOLD,
        )
        color = get_color(args)
        if args.format in ("text", "concise") and output is None:
            report = _create_report(inputs)
            progress.clear()
            _print_text(report, args.format, args.verbose, color)
        elif output is None:
            _print_bytes(_render_bytes(inputs, args.format, args.verbose), progress)
        else:
            write_atomically(output, _render_bytes(inputs, args.format, args.verbose, bool(color)))
    return evaluate_gate(args.fail_on, runs)


def _create_report(inputs: Sequence[InputLog]) -> Report:
    from diagnostics.render.model.report import Report
    from diagnostics.render.model.runs import Run

    return Report(Run(reader, log.name, log.directory) for log in inputs for reader in log.runs)


def _render_bytes(
    inputs: Sequence[InputLog], format: str, verbose: bool, color: bool = False
) -> Iterable[bytes]:
    """Return the report of `inputs` in `format`, as chunks of UTF-8."""
    if format == "json":
        return render_json([reader for log in inputs for reader in log.runs])
    report = _create_report(inputs)
    if format == "trace":
        from diagnostics.render.trace import render_trace

        return render_trace(report)
    if format == "html":
        from diagnostics.render.html.page import render_page

        return [render_page(report).encode()]
    if format == "markdown":
        from diagnostics.render.markdown import render_markdown

        return map(str.encode, render_markdown(report, verbose))
    if format == "github":
        from diagnostics.render.annotations import render_annotations

        return map(str.encode, render_annotations(report, verbose))
    if format == "concise":
        from diagnostics.render.terminal.concise import render_concise_report
        from diagnostics.render.terminal.lines import format_line

        lines = render_concise_report(report, verbose)
        return (f"{format_line(line, color)}\n".encode() for line in lines)
    from diagnostics.render.terminal.report import render_text

    return map(str.encode, render_text(report, verbose, color))


def _print_text(report: Report, format: str, verbose: bool, color: bool | None) -> None:
    """Print `report` in the text or concise `format`, adapted to the terminal."""
    from diagnostics.render.terminal.concise import render_concise_report
    from diagnostics.render.terminal.lines import LineWriter
    from diagnostics.render.terminal.report import render_report, render_verdict

    writer = LineWriter(sys.stdout, color)
    if format == "text":
        writer.write_lines(render_report(report, writer.width, verbose))
        return
    writer.write_lines(render_concise_report(report, verbose))
    if sys.stderr is not None:  # Keep standard output parseable by editors.
        writer = LineWriter(sys.stderr, color)
        writer.write_lines(render_verdict(report, writer.width))


def _print_bytes(chunks: Iterable[bytes], progress: Progress) -> None:
    """Write `chunks` to standard output as UTF-8, regardless of the locale."""
    progress.clear()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.buffer.writelines(chunks)
    else:
        sys.stdout.writelines(chunk.decode() for chunk in chunks)
    sys.stdout.flush()
