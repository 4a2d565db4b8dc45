import pytest

from diagnostics.sarif import validate
from diagnostics.sarif.github import limits
from diagnostics.sarif.validation import check_log
from tests.support.sample_logs import (
    create_indexed_log,
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    create_timeline,
)

RESULT = "/runs/0/results/0"
PHYSICAL = f"{RESULT}/locations/0/physicalLocation"
URI = f"{PHYSICAL}/artifactLocation/uri"


def get_pointers(problems):
    return [problem.pointer for problem in problems]


def test_log_with_every_kind_of_index_is_valid():
    assert check_log(create_indexed_log()) == ([], [])


@pytest.mark.parametrize(
    ("invalid_run", "pointer"),
    [
        *(
            (create_run(create_result(at=create_location(uri))), URI)
            for uri in (
                "a b.py",
                "100%.py",
                "<stdin>",
                "a\\b",
                "/a.py",
                "C:/a.py",
                "file:///a/../b",
                "é",
            )
        ),
        (create_run(create_result(at=create_location("file:///a.py", base="SRC"))), URI),
        (create_run(create_result(at=create_location("sarif:/runs/0/results/1"))), URI),
        (create_run(create_result("[x](sarif:/runs/1)")), f"{RESULT}/message/text"),
        (create_run(create_result("[x](9)")), f"{RESULT}/message/text"),
        (create_run(create_result("{0}")), f"{RESULT}/message"),
        (create_run(create_result(message={"id": "m"})), f"{RESULT}/message/id"),
        (
            create_run(create_result(at=create_location(line=3, endLine=2))),
            f"{PHYSICAL}/region/endLine",
        ),
        (
            create_run(create_result(at=create_location(startColumn=3, endColumn=2))),
            f"{PHYSICAL}/region/endColumn",
        ),
        (create_run(create_result(kind="informational", level="note")), f"{RESULT}/level"),
        (create_run(create_result(ruleIndex=0)), f"{RESULT}/ruleIndex"),
        (create_run(create_result(ruleIndex=0), rules=[{"id": "R"}]), f"{RESULT}/ruleIndex"),
        (create_run(create_result() | {"rule": {"id": "R2"}}), f"{RESULT}/ruleId"),
        (create_run({"message": {"text": "No rule."}}), RESULT),
        (
            create_run(create_result(at={"id": 1}, relatedLocations=[{"id": 1}])),
            f"{RESULT}/relatedLocations/0/id",
        ),
        (
            create_run(create_result(at={"relationships": [{"target": 2}]})),
            f"{RESULT}/locations/0/relationships/0/target",
        ),
        (
            create_run(artifacts=[{"parentIndex": 1}, {"parentIndex": 0}]),
            "/runs/0/artifacts/0/parentIndex",
        ),
        (
            create_run(originalUriBaseIds={"A": {"uri": "a/", "uriBaseId": "A"}}),
            "/runs/0/originalUriBaseIds/A/uriBaseId",
        ),
        (
            create_run(originalUriBaseIds={"A": {"uri": "file:///a"}}),
            "/runs/0/originalUriBaseIds/A/uri",
        ),
        (
            create_run(graphs=[{"nodes": [{"id": "a", "children": [{"id": "a"}]}]}]),
            "/runs/0/graphs/0/nodes/0/children/0/id",
        ),
        (create_run(create_result(at=create_location(line="1"))), f"{PHYSICAL}/region/startLine"),
        (create_run(create_result(locations=None)), f"{RESULT}/locations"),
        (create_run(create_result(properties={"loss": float("nan")})), f"{RESULT}/properties/loss"),
        (create_run(create_result(properties={"loss": {1}})), f"{RESULT}/properties/loss"),
        (create_run(create_result("\ud800")), f"{RESULT}/message/text"),
    ],
)
def test_each_violation_is_one_problem_with_its_pointer(invalid_run, pointer):
    assert get_pointers(validate(create_log(invalid_run))) == [pointer]


@pytest.mark.parametrize(
    "valid_run",
    [
        create_run(create_result(rule="R1/case", ruleIndex=0), rules=[{"id": "R1"}]),
        create_run(create_result(r"{{0}} and \[x](9)")),
        create_run(create_result(at=create_location("https://[::1]:80/a%20b?q=1#top"))),
        create_run(
            create_result(at=create_location(line=1, startColumn=9, endLine=2, endColumn=1))
        ),
        create_run(
            artifacts=[
                {"location": {"uri": "a.zip"}},
                {"location": {"uri": "/a"}, "parentIndex": 0},
            ]
        ),
    ],
)
def test_edge_cases_allowed_by_the_specification_are_valid(valid_run):
    assert check_log(create_log(valid_run)) == ([], [])


@pytest.mark.parametrize(
    "data",
    [
        create_log(create_run(rules=[{"id": "R1", "name": "R1"}])),
        create_log(create_run()) | {"$schema": "https://example.com/sarif-2.0.0.json"},
        create_log(create_run(create_result("a {brace"))),
        create_log(create_run(properties=create_timeline(create_pass("lower", result=0)))),
    ],
)
def test_warning_does_not_make_a_log_invalid(data):
    assert validate(data) == []
    assert len(check_log(data).warnings) == 1


def test_problems_in_a_long_result_list_have_correct_ordered_indexes():
    results = [create_result() for _ in range(3000)]
    results[2500], results[1024] = create_result(at=create_location("/a")), create_result("{0}")
    assert [
        pointer.split("/")[4]
        for pointer in get_pointers(validate(create_log(create_run(*results))))
    ] == [
        "1024",
        "2500",
    ]


@pytest.mark.parametrize(
    ("data", "pointer"),
    [
        (create_log(), "/runs"),
        (create_log(create_run(), create_run()), "/runs/1"),
        (create_log(*(create_run(tool=str(number)) for number in range(21))), "/runs"),
        (create_log(create_run(create_result(locations=[]))), RESULT),
        (create_log(create_run(create_result(at={"logicalLocations": [{"name": "f"}]}))), RESULT),
        (
            create_log(create_run(create_result(locations=[create_location()] * 1001))),
            f"{RESULT}/locations",
        ),
        (
            create_log(create_run(rules=[{"id": "R1"}, {"id": "R1", "name": "b"}])),
            "/runs/0/tool/driver/rules/1/id",
        ),
        (
            create_log(
                create_run(
                    rules=[{"id": "R1", "properties": {"tags": list("abcdefghijklmnopqrstu")}}]
                )
            ),
            "/runs/0/tool/driver/rules/0/properties/tags",
        ),
    ],
)
def test_github_check_rejects_some_valid_logs(data, pointer):
    assert validate(data) == []
    assert get_pointers(check_log(data, github=True).errors) == [pointer]


def test_github_accepts_one_run_per_category():
    runs = [create_run(automationDetails={"id": name}) for name in ("linux/1", "mac/1", "mac/2")]
    assert get_pointers(check_log(create_log(*runs), github=True).errors) == ["/runs/2"]


def test_github_limits_the_gzipped_size_and_the_results(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GZIPPED_BYTES", 50)
    monkeypatch.setattr(limits, "MAX_RESULTS", 1)
    errors = check_log(create_log(create_run(create_result(), create_result())), github=True).errors
    assert get_pointers(errors) == ["", "/runs/0/results"]
