import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from diagnostics.cli.main import main
from tests.support import needs
from tests.support.views import (
    FORMATS,
    create_failed_export_log,
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    run_show,
    save_log,
)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def read_manifest():
    with (needs.require_corpus() / "MANIFEST.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_counts_match_the_corpus_manifest(capsys):
    for row in read_manifest():
        assert main(["show", str(needs.require_corpus() / row["file"]), "--format", "json"]) == 0
        data = json.loads(capsys.readouterr().out)
        keys = ("errors", "warnings", "notes", "inactive")
        assert [data[key] for key in keys] == [int(row[key]) for key in keys], row["file"]
        assert len(data["results"]) == int(row["results"]), row["file"]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_renders_the_corpus(capsys, format):
    assert main(["show", str(needs.require_corpus()), "--format", format, "-v"]) == 0
    assert "TUT1001" in capsys.readouterr().out


@pytest.mark.parametrize(("level", "expected_status"), [("error", 0), ("warning", 1), ("note", 1)])
def test_gate_fails_at_its_level_and_above(level, expected_status):
    assert (
        main(
            [
                "show",
                save_log(create_log(create_run([create_result("Hm.", "warning")]))),
                "--fail-on",
                level,
            ]
        )
        == expected_status
    )


@pytest.mark.parametrize("format", FORMATS)
def test_failed_run_fails_the_gate_and_every_format_has_the_reason(capsys, format):
    failed_run = create_run()
    notification = {"level": "error", "message": {"text": "The licence server is down."}}
    failed_run["invocations"][0]["toolExecutionNotifications"] = [notification]
    assert (
        main(["show", save_log(create_log(failed_run)), "--format", format, "--fail-on", "error"])
        == 1
    )
    assert "The licence server is down." in capsys.readouterr().out


@pytest.mark.parametrize("format", FORMATS)
def test_output_file_equals_piped_output(capsys, monkeypatch, format):
    monkeypatch.delenv("COLUMNS", raising=False)
    piped = run_show(capsys, create_failed_export_log(), "--format", format)
    assert run_show(capsys, create_failed_export_log(), "--format", format, "-o", "new/out") == ""
    assert Path("new/out").read_text(encoding="utf-8") == piped


def test_unreadable_log_leaves_no_output_file(capsys):
    Path("cut.sarif").write_text('{"runs": [')
    assert main(["show", save_log(create_failed_export_log()), "cut.sarif", "-o", "out"]) == 2
    assert capsys.readouterr().err.startswith("cut.sarif: ")
    assert not Path("out").exists()


def test_output_never_overwrites_the_input_log(capsys):
    assert main(["show", save_log(create_failed_export_log()), "-o", "./a.sarif"]) == 2
    assert json.loads(Path("a.sarif").read_text()) == create_failed_export_log()


def test_json_format_imports_no_rendering_library():
    script = (
        "import sys; from diagnostics.cli.main import main;"
        "assert main(['show', 'a.sarif', '--format', 'json']) == 0;"
        "sys.exit(sorted({'rich', 'jinja2', 'markdown_it'} & set(sys.modules)) or 0)"
    )
    save_log(create_failed_export_log())
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("format", FORMATS)
def test_huge_numbers_do_not_overflow(capsys, format):
    result_location = create_location(startLine=10**30, startColumn=10**30)
    passes = [create_pass("lower") | {"durationNs": 10**400}]
    huge = create_log(
        create_run([create_result("Bad.", at=result_location)], passes, counters={"nodes": 10**30})
    )
    assert "Bad." in run_show(capsys, huge, "--format", format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("invalid_fields", "cause"),
    [
        ({"passes": [create_pass("a", parent=3)]}, "passes[0].parent: "),
        ({"counters": []}, "counters: "),
        ({"format": 2}, "format: "),
    ],
)
def test_malformed_timeline_prints_one_warning(capsys, format, invalid_fields, cause):
    malformed_run = create_run([create_result("Bad.")])
    malformed_run["properties"]["diagnostics"] |= invalid_fields
    assert (
        main(["show", save_log(create_log(create_run(), malformed_run)), "--format", format]) == 0
    )
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert line.startswith("a.sarif: warning: ")
    assert f"runs[1].properties.diagnostics.{cause}" in line
    # These formats embed the warning, because their readers do not see standard error.
    assert (cause.partition(":")[0].rpartition(".")[2] + ": " in out) == (
        format in ("markdown", "html")
    )


def test_another_tools_diagnostics_property_causes_no_warning(capsys):
    other = create_run() | {"properties": {"diagnostics": {"format": "long"}}}
    assert main(["show", save_log(create_log(other))]) == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_displayed_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    assert main(["show", save_log(create_log(create_run([create_result("Bad.")] * 6000)))]) == 0
    assert ("6,000 diagnostics" in stream.getvalue()) == is_terminal
    assert stream.getvalue().rpartition("\r")[2] == ""


@pytest.mark.parametrize(
    ("name", "prefix"), [("a.html", "<!"), ("a.json", "{"), ("a.txt", "error")]
)
def test_format_is_inferred_from_the_output_extension(name, prefix):
    assert main(["show", save_log(create_failed_export_log()), "-o", name]) == 0
    assert Path(name).read_text(encoding="utf-8").startswith(prefix)
