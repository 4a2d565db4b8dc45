"""The output of `context.show()` and `render()` inside a host compiler."""

import ast
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import diagnostics
from diagnostics import Level, report
from diagnostics.cli.main import main
from diagnostics.render.terminal.report import print_diagnostics
from diagnostics.sarif.markdown import REPRODUCER_HINT_MARKDOWN
from tests.support.recorded import RULE, create_context
from tests.support.views import create_location, create_result, create_run


def print_to_string(sarif_run, **options):
    print_diagnostics(sarif_run, file := io.StringIO(), **options)
    return file.getvalue()


def create_numbered_results(count, level="error"):
    return [
        create_result(f"Number {index}.", level, f"EX00{1 + index % 2}") for index in range(count)
    ]


@pytest.mark.parametrize(
    ("options", "displayed_count"),
    [({}, 20), ({"limit": 0}, 0), ({"limit": 3}, 3), ({"limit": None}, 25)],
)
def test_errors_are_in_reporting_order_and_omitted_ones_are_counted(options, displayed_count):
    text = print_to_string(create_run(create_numbered_results(25)), **options)
    assert re.findall(r"Number (\d+)", text) == [str(index) for index in range(displayed_count)]
    assert (f"… and {25 - displayed_count} more errors\n" in text) == (displayed_count < 25)


def test_error_limit_does_not_apply_to_warnings():
    assert (
        print_to_string(create_run(create_numbered_results(15, "warning")), limit=1).count(
            "warning["
        )
        == 15
    )


def test_summary_false_omits_the_verdict():
    assert (
        print_to_string(create_run(create_numbered_results(1)), summary=False)
        == "error[EX001] unsupported-op: Number 0.\n"
    )


def test_command_line_flags_are_not_mentioned():
    details = "```\n" + "line\n" * 40 + f"```\n\n{REPRODUCER_HINT_MARKDOWN}"
    related = [create_location(startLine=index) for index in range(1, 30)]
    sarif_run = create_run(
        [
            create_result("Bad.", details=details, relatedLocations=related),
            *create_numbered_results(30),
        ]
    )
    notes = [{"level": "warning", "message": {"text": f"Note {index}."}} for index in range(9)]
    sarif_run["invocations"][0]["toolExecutionNotifications"] = notes
    text = print_to_string(sarif_run)
    assert "28 more lines" in text
    assert "4 more notifications" in text
    assert not re.search(r" --?[a-z]|^-v", text, re.MULTILINE)


@pytest.mark.parametrize("verbose", [False, True])
def test_flag_in_a_hint_is_printed_only_by_the_command(capsys, verbose):
    with create_context(output="a.sarif") as context:
        diagnostic = report(RULE, what="x", level=Level.ERROR)
        diagnostic.error("Pass check_outputs=True (`diagnostics run --check-outputs`).")
    context.show(output := io.StringIO(), verbose=verbose)
    for text in diagnostic.render(verbose=verbose), output.getvalue():
        assert "   | Pass check_outputs=True." in text.splitlines()
    main(["show", "a.sarif"])
    assert "(`diagnostics run --check-outputs`)." in capsys.readouterr().out


@pytest.mark.parametrize("limit", [-1, "3"])
def test_invalid_limit_is_rejected(limit):
    with pytest.raises(ValueError, match="limit: "):
        print_to_string(create_run(), limit=limit)


def test_simple_error_is_printed_without_slow_imports():
    sarif_run = create_run(
        [create_result("Bad.", at=create_location(startLine=1, startColumn=1, context="x = 1"))]
    )
    script = (
        "import sys; from diagnostics.render.terminal.report import print_diagnostics;"
        f"print_diagnostics({sarif_run!r}, sys.stdout);"
        "sys.exit(sorted({'rich', 'markdown_it', 'jsonschema_rs'} & set(sys.modules)) or 0)"
    )
    assert b"x = 1" in subprocess.check_output([sys.executable, "-c", script], env=os.environ)


def iter_message_literals(path):
    """Yield the string literals of the module at `path` that are not docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def test_recorded_messages_name_a_flag_only_in_the_form_that_render_removes():
    packages = "core", "checking", "instrumentation", "integrations", "rules", "storage"
    source_directory = Path(diagnostics.__file__).parent
    paths = [path for name in packages for path in (source_directory / name).rglob("*.py")]
    assert paths
    assert not [
        (path.name, text)
        for path in paths
        for text in iter_message_literals(path)
        if re.search(r"(?<!\S)(?<!\(`diagnostics run )--[a-z]", text)
        and "--min-cosine, --rtol" not in text  # Only `diagnostics compare` reports that rule.
    ]
