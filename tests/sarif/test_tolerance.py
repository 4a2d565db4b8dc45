"""Tolerant reading of the invalid logs that real tools write."""

import io
import json
import re

import pytest

from diagnostics import sarif
from diagnostics.sarif.reader import RunReader, read_log, read_runs
from diagnostics.sarif.tolerance import iter_repair_warnings
from tests.support.sample_logs import (
    create_location,
    create_log,
    create_result,
    create_run,
    run_cli,
    summarise_results,
    write_json,
)

RULES = [
    {"id": "STYLE", "defaultConfiguration": {"level": "note"}},
    {"id": "LEAK", "defaultConfiguration": {"level": "error"}},
]


def read_with_warnings(data, trailer=""):
    repairs = []
    repaired = read_log(io.BytesIO((json.dumps(data) + trailer).encode()), repairs=repairs)
    return repaired, [str(warning) for warning in iter_repair_warnings(repairs)]


@pytest.mark.parametrize(
    ("raw_level", "level"),
    [
        ("info", "note"),
        ("notice", "note"),
        ("WARN", "warning"),
        ("Error", "error"),
        ("fatal", "error"),
        ("blocker", "error"),
        (2, "error"),
    ],
)
def test_unknown_level_maps_to_the_nearest_with_one_warning(raw_level, level):
    data = create_log(create_run(create_result(level=raw_level), create_result(level=raw_level)))
    repaired, (warning,) = read_with_warnings(data)
    assert [summary[1] for summary in summarise_results(repaired)] == [level, level]
    assert re.fullmatch(
        rf"runs\[0]\.results\[0]\.level: .*{raw_level!r}.*'{level}'\D*1\D*", warning
    )
    assert len({problem.pointer for problem in sarif.validate(data)}) == 2


@pytest.mark.parametrize(
    ("invalid_run", "expected_run"),
    [
        (
            create_run(create_result(at=create_location(line="12"))),
            create_run(create_result(at=create_location(line=12))),
        ),
        (
            create_run(create_result(at=create_location(line=12.0))),
            create_run(create_result(at=create_location(line=12))),
        ),
        (create_run(create_result(rule=501)), create_run(create_result(rule="501"))),
        (create_run(create_result(message="Bad.")), create_run(create_result())),
        (create_run(create_result(locations=create_location())), create_run(create_result())),
        (
            create_run(create_result(analysisTarget="a.c")),
            create_run(create_result(analysisTarget={"uri": "a.c"})),
        ),
        (create_run(create_result(properties=[])), create_run(create_result(properties={}))),
        (
            create_run(create_result(rank="high")),
            create_run(create_result(properties={"rank": "high"})),
        ),
        (create_run(rules=["R1"]), create_run(rules=[{"id": "R1"}])),
        (create_run(rules={"R1": {"name": "a"}}), create_run(rules=[{"id": "R1", "name": "a"}])),
        (create_run(invocations={}), create_run(invocations=[])),
    ],
)
def test_value_of_the_wrong_type_is_converted(invalid_run, expected_run):
    repaired, warnings = read_with_warnings(create_log(invalid_run))
    assert (json.dumps(repaired), len(warnings)) == (json.dumps(create_log(expected_run)), 1)
    assert sarif.validate(create_log(invalid_run))


@pytest.mark.parametrize(
    ("properties", "status"),
    [
        ({"suppressions": [{"kind": "inSource", "status": "Rejected"}]}, 1),
        ({"suppressions": [{"kind": "inSource", "status": "pending"}]}, 1),
        ({"suppressions": [{"kind": "inSource", "status": "ACCEPTED"}]}, 0),
        ({"suppressions": "no"}, 1),
        ({"kind": "violation"}, 1),
        ({"baselineState": "gone"}, 1),
    ],
)
def test_invalid_value_does_not_let_an_error_pass_the_gate(capsys, tmp_path, properties, status):
    path = write_json(
        tmp_path / "a.sarif", create_log(create_run(create_result(level="error", **properties)))
    )
    assert run_cli(capsys, "show", path, "--fail-on", "error")[0] == status


@pytest.mark.parametrize("literal", ["NaN", "-Infinity", "1e999"])
def test_non_finite_number_is_read_as_a_string_and_fails_validation(capsys, tmp_path, literal):
    path = tmp_path / "a.sarif"
    data = create_log(create_run(create_result(level="error", rank="X", properties={"score": "X"})))
    path.write_text(json.dumps(data).replace('"X"', literal))
    status, _, stderr = run_cli(capsys, "show", path, "--fail-on", "error")
    assert (status, len(re.findall(rf"warning: '{literal}'\D*1\D*?\n", stderr))) == (1, 1)
    assert read_log(path)["runs"][0]["results"][0]["properties"]["score"] == literal
    assert f"'{literal}'" in sarif.validate(path)[-1].message


def test_trailing_text_is_read_with_a_warning_and_fails_validation(tmp_path):
    repaired, (warning,) = read_with_warnings(create_log(), "\n1 error generated.\n")
    assert (repaired, "'1 error generated.'" in warning) == (create_log(), True)
    (tmp_path / "a.sarif").write_text(json.dumps(create_log()) + "\n1 error generated.\n")
    assert len(sarif.validate(tmp_path / "a.sarif")) == 1


@pytest.mark.parametrize(
    "reference", [{"ruleIndex": 0}, {"ruleIndex": 7}, {"rule": {"index": 0}}, {"ruleId": "LEAK/a"}]
)
def test_rule_id_has_priority_over_a_stale_index(reference):
    stale = create_result(rule="LEAK") | {"ruleIndex": 0} | reference
    assert RunReader(create_run(stale, rules=RULES)).get_level(stale) == "error"


def test_stale_indexes_produce_one_warning():
    reader = RunReader(create_run(*[create_result(rule="LEAK", ruleIndex=0)] * 3, rules=RULES))
    (warning,) = reader.iter_warnings()
    assert re.fullmatch(r"\D*'LEAK'\D*2\D*", warning.message)


@pytest.mark.parametrize("kind", ["error", "fatal error", "internal compiler error"])
def test_gcc_rule_id_is_read_as_the_level(kind):
    (reader,) = read_runs(
        create_log(create_run(gcc_result := create_result(rule=kind), tool="GNU C++17"))
    )
    assert (reader.get_level(gcc_result), reader.get_rule_id(gcc_result), reader.tab_stop) == (
        "error",
        None,
        8,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("In handlers[4](0).", "In handlers[4](0)."),
        ("In handlers[4](1).", "In handlers[4](1)."),
        ("From [here](1).", "From here."),
        ("来自[这里](1)。", "来自这里。"),
        (r"From [a\[0\]](1).", "From a[0]."),
        (r"Use a\[0\].", "Use a[0]."),
        (r"The pattern \[\d+\].", r"The pattern \[\d+\]."),
        ("After [(1)](sarif:/runs/0/results/0).", "After (1)."),
    ],
)
def test_only_valid_links_and_escapes_are_stripped_from_text(text, expected):
    linking_result = create_result(text, relatedLocations=[{"id": 1, **create_location()}])
    assert summarise_results(create_log(create_run(linking_result)))[0][2] == expected


def test_run_without_results_passes_only_if_execution_succeeded(capsys, tmp_path):
    run_without_results = {"tool": {"driver": {"name": "tool"}}}
    path = write_json(tmp_path / "a.sarif", create_log(run_without_results))
    assert run_cli(capsys, "show", path, "--fail-on", "error")[0] == 1
    write_json(
        path, create_log(run_without_results | {"invocations": [{"executionSuccessful": True}]})
    )
    status, _, stderr = run_cli(capsys, "show", path, "--fail-on", "error")
    assert (status, stderr.count(": warning: ")) == (0, 1)
