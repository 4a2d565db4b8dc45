"""The full text of the messages of `diagnostics.sarif`. No other test matches their wording."""

import gzip
import io
import json
from pathlib import Path

import pytest

from diagnostics import DiagnosticContext, sarif
from diagnostics.sarif.github import limits
from diagnostics.sarif.github.upload import make_uploadable
from diagnostics.sarif.reader import RunReader, read_log
from diagnostics.sarif.tolerance import iter_repair_warnings
from diagnostics.sarif.validation import check_log
from tests.support.github_runs import REJECTED_RUNS, RULE_DESCRIPTIONS, create_run_with_rule
from tests.support.sample_logs import (
    create_location,
    create_log,
    create_result,
    create_run,
    run_cli,
    write_json,
)

TEXT = json.dumps(create_log(create_run(create_result("Café"))), indent=2, ensure_ascii=False)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_log(*runs):
    return json.dumps(create_log(*runs)).encode()


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ([b"", b" \r\n"], "bad.sarif: the file is empty (did the tool that writes it fail?)"),
        (
            [TEXT.encode()[:-20]],
            "bad.sarif: the JSON is truncated at line 28, column 10"
            " (did the tool that writes it finish?)",
        ),
        (
            [TEXT.encode("utf-16")[:-1]],
            "bad.sarif: the file is truncated inside a UTF-16 character",
        ),
        (
            [gzip.compress(TEXT.encode())[:-9]],
            "bad.sarif: the gzip data is truncated or corrupt"
            " (Compressed file ended before the end-of-stream marker was reached)",
        ),
        (
            [b"<html>Not found</html>"],
            "bad.sarif: not JSON: the file starts with '<html>Not found</html>'",
        ),
        (
            [b"[INFO] scanning\n" + TEXT.encode()],
            "bad.sarif: unexpected text before the JSON: '[INFO] scanning'"
            " (keep other output out of the file)",
        ),
        (
            [TEXT.encode() * 2],
            "bad.sarif: extra data after the JSON at line 32, column 2 (expected one log per file)",
        ),
        (
            [b'{"runs": [], "version": "2.1.0",}'],
            "bad.sarif: invalid JSON: illegal trailing comma before end of object at line 1, column"
            " 32, near ',}'",
        ),
        (
            [b'{"runs": [], "properties": {"x": ' + b"1" * 5000 + b"}}"],
            "bad.sarif: a number has 5,000 digits (write it as a string)",
        ),
        (
            ['{\n"runs": "café"}'.encode("cp1252")],
            "bad.sarif: line 2 is not valid UTF-8 (save the file as UTF-8)",
        ),
        (
            [b'{"version": "1.0.0", "runs": []}'],
            "bad.sarif: unsupported SARIF version: expected 2.1.0, got '1.0.0'"
            " (configure the tool to write 2.1.0, or convert the file with the SARIF multitool)",
        ),
        (
            [b'{"name": "package", "version": "1.0.0"}', b"[]"],
            'bad.sarif: not a SARIF log: expected a JSON object with "runs"',
        ),
        ([b"[" * 129 + b"]" * 129], "bad.sarif: nesting depth exceeds the limit of 128 levels"),
        (
            [b" " * 10_001],
            "bad.sarif: the content exceeds the size limit of 10,000 bytes",
        ),
        (
            [encode_log(create_run("oops"))],
            "bad.sarif: runs[0].results[0]: expected an object, got 'oops'",
        ),
        (
            [encode_log(create_run(invocations=[{"executionSuccessful": "no"}]))],
            "bad.sarif: runs[0].invocations[0].executionSuccessful: expected true or false, got"
            " 'no'",
        ),
    ],
    ids=lambda value: value[11:40] if isinstance(value, str) else "",
)
def test_unreadable_file(contents, expected):
    for content in contents:
        Path("bad.sarif").write_bytes(content)
        with pytest.raises(sarif.UnreadableError) as caught:
            read_log("bad.sarif", max_size=10_000)
        assert str(caught.value) == expected


def test_out_of_memory_while_reading():
    class ExhaustedStream(io.BytesIO):
        name = "big.sarif"

        def read(self, size=-1):
            raise MemoryError

    with pytest.raises(sarif.UnreadableError) as caught:
        read_log(ExhaustedStream())
    assert str(caught.value) == "big.sarif: not enough memory to read the file"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            encode_log(create_run(*[create_result(level="info")] * 2)),
            "runs[0].results[0].level: expected one of none, note, warning, error, got 'info'; read"
            " as 'note' (and 1 more)",
        ),
        (
            encode_log(create_run(create_result(properties={"score": float("nan")}))),
            "'NaN' is not a finite number; read as a string",
        ),
        (
            encode_log() + b"\n1 error generated.\n",
            "the text after the JSON is ignored: '1 error generated.'",
        ),
    ],
    ids=["level", "not-finite", "trailing-text"],
)
def test_repair_warning(content, expected):
    repairs = []
    read_log(io.BytesIO(content), repairs=repairs)
    (warning,) = iter_repair_warnings(repairs)
    assert str(warning) == expected


@pytest.mark.parametrize(
    ("run_data", "expected"),
    [
        (
            create_run(
                *[create_result(rule="B", ruleIndex=0)] * 3, rules=[{"id": "A"}, {"id": "B"}]
            ),
            "ruleId 'B' does not match ruleIndex; ruleId is used (and 2 more)",
        ),
        (
            {"tool": {"driver": {"name": "t"}}, "invocations": [{"executionSuccessful": True}]},
            "the run has no results array; read as empty, because executionSuccessful is true",
        ),
    ],
    ids=["stale-index", "no-results"],
)
def test_reader_warning(run_data, expected):
    (warning,) = RunReader(run_data).iter_warnings()
    assert warning.message == expected


@pytest.mark.parametrize(
    ("run_data", "expected"),
    [
        (
            create_run(create_result(at=create_location(line=0))),
            "runs[0].results[0].locations[0].physicalLocation.region.startLine: 0 is less than"
            " the minimum of 1 (lines count from 1)",
        ),
        (
            create_run(create_result(ruleIndex=0)),
            "runs[0].results[0].ruleIndex: index 0 is out of range for the rules of 'tool'"
            " (the array is empty)",
        ),
        (
            create_run(artifacts=[{"location": {"uri": "a.py"}}] * 2),
            "runs[0].artifacts: [{...}, {...}] has non-unique elements",
        ),
    ],
    ids=["minimum", "index", "duplicate"],
)
def test_validation_problem(run_data, expected):
    (problem,) = sarif.validate(create_log(run_data))
    assert str(problem) == expected


def test_circular_log():
    data = create_log(create_run())
    data["properties"] = data
    assert (
        sarif.validate(data)[0].message
        == "nesting depth exceeds the limit of 128 levels, or there is a circular reference"
    )


@pytest.mark.parametrize(
    ("logs", "expected"),
    [
        (
            "a.sarif",
            "logs: expected an iterable of logs or paths, got str (call merge([first, second]))",
        ),
        (
            [DiagnosticContext("tool", "1").sarif()],
            "expected a dict or a SarifLog, as context.sarif_log() returns, got Run",
        ),
    ],
    ids=["one-log", "run"],
)
def test_merge_argument_type(logs, expected):
    with pytest.raises(TypeError) as caught:
        sarif.merge(logs)
    assert str(caught.value) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"results": [create_result(locations=[])]},
            "runs[0].results[0]: GitHub requires at least one location, each with a file"
            " (`diagnostics merge --github --fallback-file PATH` keeps results without a file)",
        ),
        (
            {"results": [create_result(message={"text": "In {0}.", "arguments": ["f"]})]},
            "runs[0].results[0].message.arguments: GitHub may not substitute message arguments"
            " (`diagnostics merge --github` repairs this)",
        ),
        (
            {"invocations": [{"executionSuccessful": False}]},
            "runs[0].invocations[0].executionSuccessful: GitHub may reject a failed run"
            " (keep the value false, or the upload closes alerts)",
        ),
    ],
    ids=["no-file", "arguments", "failed-run"],
)
def test_github_problem(changes, expected):
    errors, warnings = check_log(create_log(create_run_with_rule() | changes), github=True)
    (problem,) = errors + warnings
    assert str(problem) == expected


def get_repair_lines(capsys, run_data):
    """Return the repair counts that `merge --github` prints for `run_data`."""
    write_json(Path("in.sarif"), create_log(run_data))
    stderr = run_cli(capsys, "merge", "in.sarif", "--github", "-o", "up.sarif")[2]
    lines = stderr.splitlines()
    return [line.removeprefix("up.sarif: ") for line in lines if line.startswith("up.sarif: ")]


def test_github_repair_of_a_rule_without_descriptions(capsys):
    assert get_repair_lines(capsys, create_run(create_result(), rules=[{"id": "R1"}])) == [
        "rules with missing descriptions filled in: 1"
    ]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("level", ["unknown values of level read as 'note': 1"]),
        ("line-type", ["values converted to an integer: 1"]),
        ("line-range", ["regions with a line or column below 1, raised to 1: 1"]),
        ("uri-syntax", ["paths rewritten as valid URIs: 1"]),
        ("null", ["null properties removed: 1"]),
        (
            "related-location",
            ["related locations without a file moved to their result's location: 1"],
        ),
        (
            "related-uri-scheme",
            [
                "URIs with a scheme other than file moved into a property bag: 1",
                "related locations without a file moved to their result's location: 1",
            ],
        ),
        (
            "flow-step",
            ["flow steps without a file moved to the previous step's or the result's location: 1"],
        ),
        ("message", ["missing values of result.message.text filled in: 1"]),
        ("stacks", ["malformed or incomplete values of stacks moved into a property bag: 2"]),
        (
            "fixes",
            [
                "malformed or incomplete values of replacements moved into a property bag: 1",
                "malformed or incomplete values of artifactChanges moved into a property bag: 2",
                "malformed or incomplete values of fixes moved into a property bag: 1",
            ],
        ),
        ("suppression-kind", ["missing values of suppression.kind filled in: 1"]),
        (
            "suppression-value",
            [
                "malformed or incomplete values of kind moved into a property bag: 1",
                "missing values of suppression.kind filled in: 1",
            ],
        ),
        ("invocation", ["missing values of executionSuccessful set to true: 1"]),
        (
            "provenance",
            [
                "malformed or incomplete values of versionControlProvenance moved into a property"
                " bag: 1"
            ],
        ),
        (
            "artifact-uri-scheme",
            ["URIs with a scheme other than file moved into a property bag: 1"],
        ),
        ("tool-name", ["missing values of toolComponent.name filled in: 1"]),
        ("rule-id", ["missing values of reportingDescriptor.id filled in: 1"]),
        ("duplicate-rule", ["duplicate rules removed: 1"]),
        ("stale-index", ["rule indexes corrected to match the rule id: 1"]),
        ("unknown-rule", ["rule indexes removed because no rule has the result's id: 1"]),
        ("help-text", ["missing values of multiformatMessageString.text filled in: 1"]),
        ("text-length", ["rule names and descriptions truncated to GitHub's limit: 1"]),
        ("duplicate-tag", ["duplicate tags, locations and other array items removed: 1"]),
        ("severity-type", ["values of security-severity converted to a numeric string: 1"]),
        ("severity-null", ["invalid values of security-severity renamed to security-severity_: 1"]),
    ],
)
def test_github_repair(capsys, case, expected):
    # Most cases also have a rule without descriptions.
    (common_line,) = get_repair_lines(capsys, create_run(create_result(), rules=[{"id": "R1"}]))
    common_label = common_line.rpartition(": ")[0]
    for run_data in REJECTED_RUNS[case]:
        lines = get_repair_lines(capsys, run_data)
        assert [line for line in lines if not line.startswith(common_label)] == expected


def create_described_run(*results, **properties):
    return create_run(*results, rules=[{"id": "R1", **RULE_DESCRIPTIONS}], **properties)


@pytest.mark.parametrize(
    ("runs", "fallback_uri", "expected"),
    [
        (
            [create_described_run()] * 2,
            None,
            {"runs merged into another with the same tool and category": 1},
        ),
        (
            [create_described_run(create_result(locations=[]))],
            None,
            {
                "results of level warning removed"
                " because they have no file (--fallback-file keeps them)": 1
            },
        ),
        (
            [create_described_run(create_result(locations=[]))],
            "a.toml",
            {"results moved to the fallback file": 1},
        ),
        (
            [create_described_run(create_result(message={"text": "{0}", "arguments": ["f"]}))],
            None,
            {"messages with their arguments substituted": 1},
        ),
        (
            [create_described_run() | {"results": None}],
            None,
            {
                "failed runs with executionSuccessful set to false": 1,
                "missing results arrays set to []": 1,
            },
        ),
        (
            [create_described_run(create_result(), create_result(), create_result(level="note"))],
            None,
            {"results of level note removed to fit the limit of 2 per run": 1},
        ),
        (
            [create_described_run(create_result(), tool=str(index)) for index in range(21)],
            None,
            {
                "runs of 20 removed to fit the limit of 20 tools": 1,
                "results of level warning removed with their run": 1,
            },
        ),
    ],
    ids=["fold", "no-file", "fallback", "arguments", "failed", "max-results", "max-runs"],
)
def test_github_upload_change_description(monkeypatch, runs, fallback_uri, expected):
    monkeypatch.setattr(limits, "MAX_RESULTS", 2)
    data = read_log(io.BytesIO(encode_log(*runs)))
    assert dict(make_uploadable(data, fallback_uri=fallback_uri)) == expected


def test_github_size_limit_change_description(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GZIPPED_BYTES", 1)
    assert dict(make_uploadable(create_log(create_described_run(create_result())))) == {
        "results of level warning removed to fit 10 MB": 1
    }
