import pytest

from diagnostics.sarif.reader import RunReader, is_inactive, read_runs
from tests.support.sample_logs import (
    create_indexed_log,
    create_location,
    create_log,
    create_result,
    create_run,
    summarise_results,
)

GUID = "0A1B2C3D-0000-4000-8000-000000000000"


def test_rules_levels_messages_and_files_are_resolved():
    assert summarise_results(create_indexed_log()) == [
        ("R1", "error", "From a: x.", "a.py", 3),
        ("X1", "warning", "See this and that in a.", "a.py", 1),
        ("only-a", "note", "Overridden in a.", "c.py", 1),
    ]


@pytest.mark.parametrize(
    ("properties", "level"),
    [
        ({"ruleId": "R1", "kind": "pass", "level": "error"}, "none"),
        ({"ruleId": "R1", "level": "note"}, "note"),
        ({"ruleId": "R1/a/b"}, "error"),
        ({"ruleId": "R1", "ruleIndex": 99}, "error"),
        ({"ruleIndex": 0}, "error"),
        ({"rule": {"guid": GUID.lower()}}, "error"),
        ({"ruleId": "X1"}, "note"),
        ({"rule": {"index": 0, "toolComponent": {"name": "pack"}}}, "note"),
        ({"ruleId": "R1", "provenance": {"invocationIndex": 1}}, "none"),
        ({"ruleId": "R10"}, "warning"),
        ({}, "warning"),
    ],
)
def test_level_resolution_follows_the_specified_precedence(properties, level):
    override = {"descriptor": {"id": "R1"}, "configuration": {"level": "none"}}
    data = create_run(
        rules=[{"id": "R1", "guid": GUID, "defaultConfiguration": {"level": "error"}}],
        invocations=[{}, {"ruleConfigurationOverrides": [override]}],
    )
    rules = [{"id": "X1", "defaultConfiguration": {"level": "note"}}]
    data["tool"]["extensions"] = [{"name": "pack", "rules": rules}]
    assert RunReader(data).get_level(properties) == level


@pytest.mark.parametrize(
    ("properties", "inactive"),
    [
        ({"baselineState": "absent"}, True),
        ({"suppressions": []}, False),
        ({"suppressions": [{"kind": "inSource"}]}, True),
        ({"suppressions": [{"status": "accepted"}, {"status": "underReview"}]}, False),
        ({"suppressions": [{"status": "rejected"}]}, False),
    ],
)
def test_only_absent_or_definitely_suppressed_results_are_inactive(properties, inactive):
    assert is_inactive(properties) is inactive


@pytest.mark.parametrize(
    ("uri", "base", "path"),
    [
        ("my%20app/a.py", None, "my app/a.py"),
        ("./src\\a.py", None, "src/a.py"),
        ("file:///C:/work/a.py", None, "C:/work/a.py"),
        ("file:///c%3A/work/a.py", None, "C:/work/a.py"),
        ("C:\\work\\a.py", None, "C:/work/a.py"),
        ("file://server/share/a.py", None, "//server/share/a.py"),
        ("file://localhost/work/a.py", None, "/work/a.py"),
        ("file:///root-dir/caf%C3%A9.py", None, "caf\u00e9.py"),
        ("https://example.com/a%20b", None, "https://example.com/a%20b"),
        ("a.py", "SRC", "src/a.py"),
        ("a.py", "%UNDEFINED%", "a.py"),
        ("a.py", "LOOP", "x/a.py"),
    ],
)
def test_each_uri_form_resolves_to_its_path(monkeypatch, tmp_path, uri, base, path):
    monkeypatch.chdir(tmp_path)
    bases = {
        "ROOT": {"uri": "file:///root-dir/"},
        "SRC": {"uri": "src/", "uriBaseId": "ROOT"},
        "LOOP": {"uri": "x/", "uriBaseId": "LOOP"},
    }
    assert RunReader(create_run(originalUriBaseIds=bases)).get_path_and_line(
        create_result(at=create_location(uri, 4, base))
    ) == (
        path,
        4,
    )


def test_path_in_the_working_directory_is_relative_to_it(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    data = create_run(originalUriBaseIds={"SRC": {"uri": f"{tmp_path.as_uri()}/pkg/"}})
    assert RunReader(data).get_path_and_line(
        create_result(at=create_location("a.py", 0, "SRC"))
    ) == ("pkg/a.py", None)


@pytest.mark.parametrize(
    ("data", "failed"),
    [
        (create_log(create_run()), False),
        (create_log(), False),
        ({"version": "2.1.0", "runs": None}, True),
        (create_log({"tool": {"driver": {"name": "tool"}}}), True),
        (create_log(create_run(invocations=[{"executionSuccessful": False}])), True),
        (
            create_log(
                create_run(invocations=[{"toolExecutionNotifications": [{"level": "error"}]}])
            ),
            True,
        ),
        (
            create_log(
                create_run(invocations=[{"toolConfigurationNotifications": [{"level": "error"}]}])
            ),
            True,
        ),
        (
            create_log(
                create_run(invocations=[{"toolExecutionNotifications": [{"level": "warning"}]}])
            ),
            False,
        ),
    ],
)
def test_incomplete_run_is_detected_as_failed(data, failed):
    assert any(reader.get_failures() for reader in read_runs(data)) is failed
