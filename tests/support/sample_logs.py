"""Builders of small logs for the tests of reading, validation, merging and diffing."""

import csv
import json

from diagnostics.cli.main import main
from diagnostics.sarif.reader import read_runs
from tests.support import needs


def create_location(uri="a.py", line=1, base=None, **region):
    file = {"uri": uri} | ({"uriBaseId": base} if base else {})
    return {"physicalLocation": {"artifactLocation": file, "region": {"startLine": line, **region}}}


def create_result(text="Bad.", rule="R1", at=None, **properties):
    return {
        "ruleId": rule,
        "message": {"text": text},
        "locations": [at or create_location()],
        **properties,
    }


def create_run(*results, tool="tool", rules=None, **properties):
    driver = {"name": tool} | ({"rules": rules} if rules else {})
    return {"tool": {"driver": driver}, "results": list(results), **properties}


def create_log(*runs, **properties):
    return {"version": "2.1.0", "runs": list(runs), **properties}


def create_timeline(*passes, **properties):
    return {"diagnostics": {"format": 1, "passes": list(passes), "counters": {}, **properties}}


def create_pass(name, ms=1, status="ok", **properties):
    return {"name": name, "startNs": 0, "durationNs": ms * 10**6, "status": status, **properties}


def create_indexed_log(tag="a"):
    """Return a valid log that uses every kind of index. Each `tag` produces different entries."""
    extension = {"name": "pack", "rules": [{"id": f"X-{tag}"}, {"id": "X1"}]}
    rules = [
        {"id": f"only-{tag}", "relationships": [{"target": {"index": 1, "id": "R1"}}]},
        {
            "id": "R1",
            "defaultConfiguration": {"level": "error" if tag == "a" else "note"},
            "messageStrings": {"m": {"text": f"From {tag}: {{0}}."}},
        },
    ]
    indexed = {
        "physicalLocation": {
            "artifactLocation": {"index": 1},
            "region": {"startLine": 3, "startColumn": 2, "endColumn": 4},
            "contextRegion": {"startLine": 2, "endLine": 4},
            "address": {"index": 0},
        },
        "logicalLocations": [{"index": 1}],
    }
    first = {
        "ruleId": "R1",
        "ruleIndex": 1,
        "message": {"id": "m", "arguments": ["x"]},
        "locations": [indexed],
        "codeFlows": [{"threadFlows": [{"locations": [{"index": 0}]}]}],
        "graphTraversals": [{"runGraphIndex": 0}],
        "taxa": [{"id": f"T-{tag}", "index": 0, "toolComponent": {"index": 0}}],
        "webRequest": {"index": 0},
        "provenance": {"invocationIndex": 0},
        "properties": {"tags": ["t"], "security-severity": "9.1", "nested": {"snake_case": None}},
    }
    second = create_result(
        f"See [this](1) and [that](sarif:/runs/0/results/0) in {tag}.",
        "X1",
        rule_reference={"index": 1, "toolComponent": {"index": 1}},
        relatedLocations=[{"id": 1, **create_location("b.py")}],
    )
    second["rule"] = second.pop("rule_reference")
    main_run = create_run(
        first,
        second,
        create_result(f"Overridden in {tag}.", f"only-{tag}", create_location("c.py", base="SRC")),
        originalUriBaseIds={"SRC": {"uri": f"file:///{tag}/"}},
        artifacts=[
            {"location": {"uri": "shared.py", "index": 0}},
            {"location": {"uri": f"{tag}.py", "uriBaseId": "SRC", "index": 1}},
        ],
        logicalLocations=[{"name": tag}, {"name": "f", "parentIndex": 0, "index": 1}],
        addresses=[{"name": tag}],
        webRequests=[{"target": tag}],
        threadFlowLocations=[{"module": tag}],
        graphs=[{"nodes": [{"id": tag}]}],
        taxonomies=[{"name": f"taxonomy-{tag}", "taxa": [{"id": f"T-{tag}"}]}],
        invocations=[
            {
                "executionSuccessful": True,
                "machine": tag,
                "startTimeUtc": f"2026-01-01T00:00:0{int(tag != 'a')}Z",
                "ruleConfigurationOverrides": [
                    {"descriptor": {"index": 0}, "configuration": {"level": "note"}}
                ],
            }
        ],
        properties=create_timeline(
            create_pass(f"outer-{tag}", result=2),
            create_pass("inner", parent=0, result=0),
            instants=[{"result": 1, "parent": 1, "startNs": 5}],
            lanes=[{"processId": 1, "thread": tag}],
            counters={"nodes": 2},
        ),
    )
    main_run["tool"]["driver"]["rules"] = rules
    main_run["tool"]["extensions"] = [{"name": f"first-{tag}"}, extension]
    return create_log(main_run)


def write_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data), encoding="utf-8")
    return path


def summarise_results(data):
    """Return the rule id, level, message, path and line of each result in the log `data`."""
    return [
        reader.resolve_result(raw_result)[:5]
        for reader in read_runs(data)
        for raw_result in reader.results
    ]


def run_cli(capsys, *arguments):
    """Run `diagnostics` with `arguments`, and return its exit status, stdout and stderr."""
    status = main([str(argument) for argument in arguments])
    return (status, *capsys.readouterr())


def read_manifest():
    """Return the rows of the corpus's manifest, each with an added `path`."""
    directory = needs.require_corpus()
    with (directory / "MANIFEST.tsv").open(encoding="utf-8") as file:
        return [
            row | {"path": directory / row["file"]} for row in csv.DictReader(file, delimiter="\t")
        ]
