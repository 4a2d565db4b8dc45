"""Conversion of diagnostics to valid, deterministic SARIF results."""

import json
import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diagnostics import (
    Diagnostic,
    DiagnosticContext,
    Fix,
    Graph,
    InvalidSarifError,
    Level,
    Location,
    Rule,
    Stack,
    StackFrame,
    Tag,
    ThreadFlowLocation,
    sarif,
)
from diagnostics.core.diagnostic import get_record
from diagnostics.core.recorder import get_recorder
from diagnostics.core.sarif_locations import NO_SIDECAR_FILES, LocationBuilder
from diagnostics.core.sarif_result import ResultBuilder
from diagnostics.sarif.schema import get_definition
from diagnostics.sarif.writer import encode_json
from tests.support.recorded import (
    RULE,
    Run,
    Unprintable,
    create_context,
    get_markdown,
    get_text,
    parse_blocks,
    run_script,
)

MARKUP_LIKE_TEXTS = [
    "{op} {0} {{x}}",
    "`a` ``` b",
    "<module> <b>x</b> &amp;",
    "__init__ *args **kw _x_ a_b",
    "f[0](y) [x](1) ![i](http://a/b)",
    "# not a title",
    "- 1. > | ~~a~~ $x$ \\",
    "1) first",
    "\x1b[31m \x07 \u202e",
]


@pytest.mark.parametrize("text", MARKUP_LIKE_TEXTS)
def test_text_is_displayed_verbatim(text):
    with create_context() as context:
        diagnostic = Diagnostic(RULE, message=text)
        context.log(diagnostic)
        with diagnostic.log_section(logging.INFO, "%s", text):
            diagnostic.info(text)
            diagnostic.info(f"{text}\n  {text}")
    result = Run(context).only_result
    assert get_text(result) == text
    assert "](" not in result["message"]["text"]
    expected = [("p", text), ("h2", text), ("p", text), ("code", f"{text}\n  {text}")]
    assert parse_blocks(get_markdown(result)) == expected


def test_markdown_is_preserved_on_request():
    with create_context() as context:
        context.report(RULE, what="x").info("**%s**", "bold", markdown=True)
    assert get_markdown(Run(context).only_result) == "Found x.\n\n**bold**"


def test_multiline_message_has_a_one_line_text():
    with create_context() as context:
        context.report(RULE, what="a\n  b")
    result = Run(context).only_result
    assert parse_blocks(get_markdown(result)) == [("p", get_text(result)), ("code", "  b.")]
    assert get_text(result) == "Found a"


def test_lone_surrogate_is_escaped_in_every_field(tmp_path):
    text = "a\udc80"
    rule = Rule(text, text + "n", text, text, tags=[text])
    with (
        DiagnosticContext(text, text, output=tmp_path / "log") as context,
        context.record_pass(text),
    ):
        context.report(rule, location=Location(text, 1, text, logical_name=text)).info(text)
    assert Run(tmp_path / "log").texts == ["a\\udc80"]


def test_properties_keep_their_keys_and_become_json():
    cycle = []
    cycle.append(cycle)
    context = create_context()
    context.report(RULE, what="x").properties.update(
        snake_case={"op_type": float("nan"), 3: (10**30, float("-inf"))},
        huge=10**5000,
        odd=[Unprintable(), {"b", "a"}, cycle, Level.NOTE, -1, None],
    )
    assert Run(context).only_result["properties"] == {
        "snake_case": {"op_type": "nan", "3": [str(10**30), "-inf"]},
        "huge": hex(10**5000),
        "odd": ["<tests.Unprintable>", ["a", "b"], ["..."], 20, -1, None],
    }


def test_duplicate_attachments_are_written_once():
    class Tags(Tag):
        ONNX = "onnx"
        SLOW = 2

    location, graph = Location("a.py", 1), Graph("x -> y", "main")
    stack = Stack([StackFrame(location)])
    diagnostic = Diagnostic(
        RULE,
        locations=[location, location, Location("./a.py", 1)],
        stacks=[stack, stack],
        graphs=[graph, graph],
        tags=[Tags.ONNX, "onnx", Tags.SLOW],
    )
    diagnostic.properties["tags"] = ["onnx", 7]
    context = create_context()
    context.log(diagnostic)
    result = Run(context).only_result
    assert [len(result[key]) for key in ("locations", "stacks", "graphs")] == [1, 1, 1]
    assert result["properties"] == {"tags": ["onnx", "SLOW", "7"]}
    assert result["stacks"][0]["message"]["text"]
    assert ("code", "x -> y") in parse_blocks(get_markdown(result))
    assert "codeFlows" not in result


def test_fix_replaces_its_exact_region_or_is_omitted(tmp_path):
    (tmp_path / "m.py").write_text("y = '😀' + fancy(x)\n", encoding="utf-8")
    context = create_context(source_root=tmp_path)
    diagnostic = context.report(RULE, what="x")
    for line, start, end in (1, 11, 16), (1, 90, 95), (7, 1, 2):
        diagnostic.with_fix(Fix("Use relu.", Location("m.py", line, None, start, end), "relu"))
    run = Run(context)
    [fix] = run.only_result["fixes"]
    assert fix["artifactChanges"][0]["replacements"] == [
        {
            "deletedRegion": {"startLine": 1, "startColumn": 12, "endColumn": 17},
            "insertedContent": {"text": "relu"},
        }
    ]
    assert len(run.notification_texts) == 1


def test_identical_results_are_deduplicated_only_in_the_log():
    with create_context() as context:
        for message in "aaab":
            context.report(RULE, what="x").info(message)
    assert [result.get("occurrenceCount") for result in Run(context).results] == [3, None]
    assert len(context.diagnostics) == 4


PIPELINE = """
    ir = ["a"]
    options = DiagnosticOptions(logging.DEBUG)
    with DiagnosticContext("tool", "1.0", options, output="log.sarif") as context:
        with record_pass("grow", ir=lambda: "\\n".join(ir)):
            ir.append("b")
            report(RULE, what="x").properties["ops"] = {"Add", "Mul", "Neg"}
        diagnose_call(RULE)(len)({"p", "q", "r"})
        with record_pass("fail"):
            raise KeyError("k")
"""


def test_same_run_writes_the_same_bytes(tmp_path):
    logs = set()
    for seed in "12":
        run_script(tmp_path, PIPELINE, PYTHONHASHSEED=seed)
        text = (tmp_path / "log.sarif").read_text()
        logs.add(re.sub(r'(Ns|TimeUtc|processId)": ?[^,}]+', "", text))
    assert len(logs) == 1


def test_fingerprints_do_not_depend_on_line_numbers(tmp_path):
    def get_fingerprints(code):
        run_script(tmp_path, code)
        return [
            json.dumps(result["partialFingerprints"])
            for result in Run(tmp_path / "log.sarif").results
        ]

    before = get_fingerprints(PIPELINE)
    assert get_fingerprints("\n\n\n" + PIPELINE) == before
    assert len(set(before)) == 4


def test_log_contains_no_environment_or_local_variables(monkeypatch):
    monkeypatch.setenv("TOKEN", "".join(["env", "secret"]))
    with pytest.raises(KeyError), create_context(logging.DEBUG) as context:  # noqa: PT012
        password = "".join(["local", "secret"])  # noqa: F841
        raise KeyError
    assert not re.search("envsecret|localsecret", context.to_json())


texts = st.text(st.characters()) | st.sampled_from(MARKUP_LIKE_TEXTS)
arbitrary_values = (
    st.none() | st.integers() | st.floats() | texts | st.builds(Unprintable) | st.binary()
)
paths = st.sampled_from([__file__, "a b.py", "C:\\x\\y.py", "<stdin>", "http://[x/", "//a", "a:b"])
numbers = st.integers(-2, 300) | arbitrary_values
locations = st.builds(
    Location,
    paths | arbitrary_values,
    numbers,
    arbitrary_values,
    numbers,
    numbers,
    arbitrary_values,
    arbitrary_values,
    end_line=numbers,
)
stacks = st.builds(Stack, st.lists(st.builds(StackFrame, locations), max_size=2), arbitrary_values)


@given(st.data())
def test_log_is_valid_for_arbitrary_arguments(tmp_path, data):
    rule = Rule("T1", *(data.draw(texts) for _ in range(6)), tags=data.draw(st.lists(texts)))
    name, version, uri = (data.draw(texts) for _ in range(3))
    log_path = tmp_path / "log.sarif"
    with (
        DiagnosticContext(name, version, output=log_path, information_uri=uri) as context,
        context.record_pass(data.draw(arbitrary_values)),
    ):
        diagnostic = context.report(
            rule,
            level=data.draw(arbitrary_values),
            location=data.draw(locations | arbitrary_values),
        )
        diagnostic.message = data.draw(arbitrary_values)
        diagnostic.info(data.draw(arbitrary_values))
        diagnostic.with_location(data.draw(locations)).with_stack(
            data.draw(stacks | arbitrary_values)
        )
        diagnostic.with_graph(
            data.draw(st.builds(Graph, arbitrary_values, arbitrary_values, arbitrary_values))
        )
        diagnostic.with_fix(
            data.draw(st.builds(Fix, arbitrary_values, locations, arbitrary_values))
        )
        state = st.dictionaries(texts, arbitrary_values, max_size=2) | arbitrary_values
        flow_locations = st.builds(ThreadFlowLocation, locations, state, numbers, stacks)
        diagnostic.with_thread_flow_location(data.draw(flow_locations))
        diagnostic.tags.append(data.draw(arbitrary_values))
        diagnostic.properties[data.draw(arbitrary_values)] = data.draw(arbitrary_values)
    assert len(Run(log_path).results) == 1
    assert sarif.validate(log_path) == []


TEMPLATE_TEXTS = st.text(st.characters()) | st.sampled_from(
    [
        *MARKUP_LIKE_TEXTS,
        "",
        '"message":',
        '"diagnostics/v1":"',
        "a\nb",
        "\udc80",
        "password=12345678",
    ]
)
MODIFIERS = [
    lambda diagnostic, text: None,
    lambda diagnostic, text: diagnostic.additional_messages.append(text),
    lambda diagnostic, text: diagnostic.with_help(text),
    lambda diagnostic, text: diagnostic.suppress(text),
    lambda diagnostic, text: diagnostic.with_location(Location("other.py", 1)),
    lambda diagnostic, text: diagnostic.with_related_location(Location("other.py", 1)),
    lambda diagnostic, text: diagnostic.tags.append("tag"),
    lambda diagnostic, text: setattr(get_record(diagnostic), "reproducer", "directory"),
]


@given(
    TEMPLATE_TEXTS,
    st.lists(
        st.tuples(
            TEMPLATE_TEXTS, st.sampled_from([Level.NONE, Level.ERROR]), st.sampled_from(MODIFIERS)
        ),
        min_size=6,
    ),
)
def test_result_from_a_template_equals_the_fully_built_result(label, entries):
    context = create_context()
    builder = ResultBuilder(
        LocationBuilder(get_recorder(context).source_root, NO_SIDECAR_FILES), print
    )
    expected_lines = []
    for index, (text, level, modify) in enumerate(entries):
        location = Location("model.py", 3, message=label)
        context.log(diagnostic := Diagnostic(RULE, level, f"{index}{text}", locations=[location]))
        modify(diagnostic, text)
        expected_lines.append(encode_json(builder.build(get_record(diagnostic)) | {"ruleIndex": 0}))
    log = context.to_json().encode()
    assert [line for line in expected_lines if line not in log] == []


def test_schema_accepts_any_string_in_the_fields_that_a_template_fills():
    message = get_definition("message")["properties"]
    fingerprints = get_definition("result")["properties"]["partialFingerprints"]
    for schema in message["text"], message["markdown"], fingerprints["additionalProperties"]:
        assert schema.keys() - {"description"} == {"type"}
        assert schema["type"] == "string"


@pytest.mark.parametrize("has_help", [False, True], ids=["template", "full"])
def test_invalid_result_is_never_written(tmp_path, monkeypatch, has_help):
    def build_location(builder, location, pass_path=None):
        return {"id": "invalid" if location.line == 2 else 0}

    monkeypatch.setattr(LocationBuilder, "build_location", build_location)
    context = create_context()
    for index, line in enumerate([1, 1, 1, 2, 2]):
        diagnostic = context.report(RULE, what=index, location=Location("model.py", line))
        if has_help:
            diagnostic.with_help("Lower it.")
    with pytest.raises(InvalidSarifError, match=r"results\[3\].locations\[0\].id"):
        context.dump(tmp_path / "log.sarif")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("text", ["sarif:/runs/7", "[a](sarif:/runs/7)", "a\n[a](sarif:/runs/7)"])
def test_text_with_the_syntax_of_a_sarif_link_is_valid(tmp_path, text):
    with create_context(output=tmp_path / "log.sarif") as context:
        context.log(diagnostic := Diagnostic(RULE, message=text))
        diagnostic.warning(text)
    assert sarif.validate(tmp_path / "log.sarif") == []
