"""Conversion of a `Location` to a SARIF location that readers can resolve."""

import pytest

from diagnostics import Location
from tests.support.recorded import RULE, Run, create_context, get_artifact, get_region


@pytest.fixture
def report_at(tmp_path):
    """Return a function that reports at `Location(*args, **kwargs)` and returns the result."""
    (tmp_path / "m.py").write_bytes(b"first = 1\r\n\x0c\r\nthird = 3\r\n")

    def report_result(*args, **kwargs):
        context = create_context(source_root=tmp_path)
        context.report(RULE, what="x", location=Location(*args, **kwargs))
        return Run(context).only_result

    return report_result


@pytest.mark.parametrize(
    ("input_path", "uri"),
    [
        ("src/m.py", "src/m.py"),
        ("{root}/src/../m.py", "m.py"),
        ("file://{root}/m.py", "m.py"),
        ("src\\m.py", "src/m.py"),
        ("my model.py", "file://{root}/my%20model.py"),
        ("a#1%é.py", "file://{root}/a%231%25%C3%A9.py"),
        ("a:b.py", "file://{root}/a%3Ab.py"),
        ("/elsewhere/m.py", "file:///elsewhere/m.py"),
        ("C:\\My Models\\m.py", "file:///C:/My%20Models/m.py"),
        ("file:///C:/My%20Models/m.py", "file:///C:/My%20Models/m.py"),
        ("\\\\server\\share\\m.py", "file://server/share/m.py"),
        ("https://example.com/a b.py", "https://example.com/a%20b.py"),
    ],
)
def test_path_becomes_a_uri_that_readers_resolve(report_at, tmp_path, input_path, uri):
    if tmp_path.drive and input_path in ("a:b.py", "/elsewhere/m.py"):
        pytest.skip("on Windows, that names a drive or is on one")
    base = {} if ":" in uri else {"uriBaseId": "SRCROOT"}
    root = tmp_path.as_uri().removeprefix("file://")
    input_path = input_path.format(root=root if input_path.startswith("file:") else tmp_path)
    assert get_artifact(report_at(input_path)) == {"uri": uri.format(root=root), **base}


@pytest.mark.parametrize(
    ("line", "start", "end", "expected"),
    [
        (0, 1, 2, None),
        (5, 1, 2, None),
        (3, None, None, ({}, "third = 3")),
        (3, 6, 1, ({"startColumn": 1, "endColumn": 6}, "third")),
        (3, 0, -1, ({}, "third = 3")),
        (3, 9, 99, ({"startColumn": 9, "endColumn": 10}, "3")),
        (3, 50, 60, ({}, "third = 3")),
    ],
)
def test_region_is_clamped_to_the_file(report_at, line, start, end, expected):
    region = get_region(report_at("m.py", line, None, start, end))
    if expected:
        expected = {"startLine": line, **expected[0], "snippet": {"text": expected[1]}}
    assert region == expected


def test_context_region_is_written_only_if_it_is_a_proper_superset(report_at):
    partial_line, full_line = (
        report_at("m.py", 1, None, 1, end)["locations"][0] for end in (6, 10)
    )
    assert partial_line["physicalLocation"]["contextRegion"]["snippet"]["text"] == "first = 1"
    assert "contextRegion" not in full_line["physicalLocation"]


def test_region_and_snippet_in_a_missing_file_are_unchanged(report_at):
    region = get_region(report_at("gone.py", 900, snippet="x = 1", end_line=902))
    assert region == {"startLine": 900, "endLine": 902, "snippet": {"text": "x = 1"}}


@pytest.mark.parametrize("name", ["<stdin>", "<string>"])
def test_code_without_a_file_has_only_a_logical_location(name):
    context = create_context()
    exec(compile("context.report(RULE, what='x')", name, "exec"))
    [location] = Run(context).only_result["locations"]
    assert "physicalLocation" not in location
    assert location["logicalLocations"][-1]["fullyQualifiedName"] == f"{name}:1"
