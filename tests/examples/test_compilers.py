import ast
import os
import subprocess
import sys

import pytest

import diagnostics
from tests.support import needs
from tests.support.recorded import Run

EXAMPLES = needs.ROOT / "examples"
BUGGY_PASS = "divide-by-shifting"


def run_python(directory, *arguments, **variables):
    environment = os.environ | {"PYTHONUTF8": "1"} | variables
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=directory,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )


def run_toy_compiler(directory, source, *flags):
    (directory / "a.toy").write_bytes(source.encode())
    return run_python(directory, EXAMPLES / "toy_compiler.py", "a.toy", "-o", "a.sarif", *flags)


def get_region_text(source, region):
    """Return the text of the single-line `region` in `source`. Columns are UTF-16 code units."""
    line = source.lstrip("\ufeff").splitlines()[region["startLine"] - 1].encode("utf-16-le")
    return line[2 * region["startColumn"] - 2 : 2 * region["endColumn"] - 2].decode("utf-16-le")


@pytest.mark.parametrize("name", ["toy_compiler.py", "xdsl_pipeline.py"])
def test_example_imports_only_public_names(name):
    nodes = ast.walk(ast.parse((EXAMPLES / name).read_text(encoding="utf-8")))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    (library_import,) = [node for node in imports if node.module.startswith("diagnostics")]
    assert library_import.module == "diagnostics"
    assert {alias.name for alias in library_import.names} <= set(diagnostics.__all__)


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_spans_and_fix_cover_the_expected_characters(tmp_path, bom, newline):
    source = bom + (EXAMPLES / "area.toy").read_text(encoding="utf-8").replace("\n", newline)
    process = run_toy_compiler(tmp_path, source)
    assert process.returncode == 1
    mixed, unknown, spare, margin = Run(tmp_path / "a.sarif").results
    locations = [*mixed["locations"], *mixed["relatedLocations"], *unknown["locations"]]
    regions = [location["physicalLocation"]["region"] for location in locations]
    region_texts = [get_region_text(source, region) for region in regions]
    assert region_texts == ["+", '"📐 " + title', "width", "titel"]
    (edit,) = unknown["fixes"][0]["artifactChanges"][0]["replacements"]
    assert get_region_text(source, edit["deletedRegion"]) == "titel"
    assert spare["suppressions"][0]["justification"] == "kept for the next version"
    assert "suppressions" not in margin
    assert '6 + print "📐 " + title\n' in process.stderr
    show_output = run_python(tmp_path, "-m", "diagnostics", "show", "a.sarif").stdout
    assert show_output.startswith(process.stderr.rpartition("\n\n")[0])


@pytest.mark.parametrize(
    ("source", "flags", "status", "expected_text"),
    [
        ("let a = 1\nprint a", ["-Werror"], 0, ""),
        ("let a = 1", [], 0, "warning[TOY004]"),
        ("let a = 1", ["-Werror"], 1, "error[TOY004]"),
        ("let a = 1  # allow unused-name: soon", ["-Werror"], 0, ""),
        ("let a = 1", ["-Wno-unused-nmae"], 2, "unused-name"),
        ("print 1 +", [], 1, "Expected number or text or name."),
    ],
)
def test_flags_and_pragmas_determine_the_exit_status(
    tmp_path, source, flags, status, expected_text
):
    process = run_toy_compiler(tmp_path, source, *flags)
    assert process.returncode == status
    assert expected_text in process.stderr if expected_text else not process.stderr


def test_log_names_the_buggy_pass_and_skipping_it_avoids_the_error(tmp_path):
    needs.require_module("xdsl")
    assert run_python(tmp_path, EXAMPLES / "xdsl_pipeline.py").returncode == 1
    run = Run(tmp_path / "xdsl.sarif")
    (error,) = [result for result in run.results if result["level"] == "error"]
    assert BUGGY_PASS in error["message"]["text"]
    assert [name for name, status in run.statuses.items() if status != "ok"] == [BUGGY_PASS]
    process = run_python(tmp_path, EXAMPLES / "xdsl_pipeline.py", DIAGNOSTICS_SKIP=BUGGY_PASS)
    assert process.returncode == 0


def test_bisect_names_the_buggy_pass(tmp_path):
    needs.require_module("xdsl")
    process = run_python(tmp_path, "-m", "diagnostics", "bisect", EXAMPLES / "xdsl_pipeline.py")
    assert process.returncode == 0
    assert BUGGY_PASS in process.stdout
