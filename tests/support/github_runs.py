"""Runs that GitHub rejects, grouped by the repair that `merge --github` applies."""

from tests.support.sample_logs import create_location, create_result, create_run

RULE_DESCRIPTIONS = {
    key: {"text": "A rule."} for key in ("shortDescription", "fullDescription", "help")
}
NODE = {"logicalLocations": [{"name": "conv_7"}]}


def create_run_with_rule(**rule):
    return create_run(create_result(), rules=[{"id": "R1", **RULE_DESCRIPTIONS, **rule}])


def create_code_flows(*flow_locations):
    return [{"threadFlows": [{"locations": list(flow_locations)}]}]


REJECTED_RUNS = {
    "level": [create_run(create_result(level="info"))],
    "line-type": [create_run(create_result(at=create_location(line="3")))],
    "line-range": [create_run(create_result(at=create_location(line=0)))],
    "uri-syntax": [create_run(create_result(at=create_location("my app/[id].py")))],
    "null": [create_run(create_result(taxa=None))],
    "related-location": [create_run(create_result(relatedLocations=[NODE]))],
    "related-uri-scheme": [
        create_run(create_result(relatedLocations=[create_location("https://e.org/a")]))
    ],
    "flow-step": [
        create_run(create_result(codeFlows=create_code_flows({}))),
        create_run(
            create_result(codeFlows=create_code_flows({"index": 0})), threadFlowLocations=[{}]
        ),
    ],
    "message": [create_run(create_result(message={}))],
    "stacks": [create_run(create_result(stacks=[{}, {"frames": []}, {}]))],
    "fixes": [create_run(create_result(fixes=[{"artifactChanges": [{"replacements": []}]}]))],
    "suppression-kind": [create_run(create_result(suppressions=[{}]))],
    "suppression-value": [create_run(create_result(suppressions=[{"kind": "comment"}]))],
    "invocation": [create_run(create_result(), invocations=[{}])],
    "provenance": [create_run(create_result(), versionControlProvenance=[{}])],
    "artifact-uri-scheme": [
        create_run(create_result(), artifacts=[{"location": {"uri": "s3://b/m"}}])
    ],
    "tool-name": [create_run(create_result()) | {"tool": {}}],
    "rule-id": [create_run(create_result(), rules=[{"name": "a", **RULE_DESCRIPTIONS}])],
    "duplicate-rule": [create_run(create_result(), rules=[{"id": "R1", **RULE_DESCRIPTIONS}] * 2)],
    "stale-index": [
        create_run(create_result(ruleIndex=0), rules=[{"id": "R0"}, {"id": "R1"}]),
        create_run(create_result(ruleIndex=5), rules=[{"id": "R1"}]),
    ],
    "unknown-rule": [create_run(create_result(ruleIndex=0), rules=[{"id": "R0"}])],
    "help-text": [create_run_with_rule(help={"markdown": "*Do.*"})],
    "text-length": [
        create_run_with_rule(name="n" * 256),
        create_run_with_rule(fullDescription={"text": "d" * 1025}),
    ],
    "duplicate-tag": [create_run_with_rule(properties={"tags": ["a", "a"]})],
    "severity-type": [
        create_run_with_rule(properties={"security-severity": 6.5}),
        create_run_with_rule(properties={"security-severity": "High"}),
    ],
    "severity-null": [create_run_with_rule(properties={"security-severity": None})],
}
