"""Logs work in VS Code. The helpers emulate the observed behavior of SARIF Viewer 3.4.5."""

import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diagnostics import (
    Fix,
    Graph,
    Location,
    Stack,
    StackFrame,
    ThreadFlowLocation,
    sarif,
)
from diagnostics.sarif.reader import RunReader
from tests.support.recorded import (
    RULE,
    Run,
    create_context,
    get_artifact,
    get_markdown,
    get_region,
    parse_blocks,
)

SOURCE = """\
class Net:
    def forward(self, x):

        s = "😀😀"; y = fancy(x)
\t
        return y
z = 1
"""
LINES = SOURCE.splitlines()
MARKUP_LIKE_TEXT = "__init__ {a: {0}} f[0](y) [x](command:a) f32[1, 3]"
WORD_JOINER = "\u2060"


def resolve_file(run, result, workspace):
    """Return the file that a click on `result` opens, or None if the viewer would prompt for it."""
    artifact = get_artifact(result)
    assert "index" not in artifact
    uri = artifact["uri"]
    if uri.startswith("file:"):
        files = [uri_to_path(uri)]
    else:  # A relative URI is not decoded, and a base is not resolved any further.
        base = uri_to_path(run.run["originalUriBaseIds"][artifact["uriBaseId"]]["uri"])
        files = [base / uri, workspace / uri]
    same_name_files = list(workspace.rglob(uri.rpartition("/")[2]))
    return next(
        filter(Path.exists, files), same_name_files[0] if len(same_name_files) == 1 else None
    )


def uri_to_path(uri):
    return Path(url2pathname(urlsplit(uri).path))


def split_at_region(text, region):
    """Return the parts of `text` before, inside and after the viewer's selection of `region`.

    The selection never starts inside the indentation. A missing end column defaults to the length
    of the first line.
    """
    lines = text.split("\n")
    start_line, first_line = region["startLine"], lines[region["startLine"] - 1]

    def get_offset(line, column):
        return len(
            encode_utf16("".join(f"{previous_line}\n" for previous_line in lines[: line - 1]))
        ) + 2 * (column - 1)

    start = get_offset(
        start_line,
        max(region.get("startColumn", 1), len(first_line) - len(first_line.lstrip()) + 1),
    )
    end = get_offset(
        region.get("endLine", start_line),
        region.get("endColumn", len(encode_utf16(first_line)) // 2 + 1),
    )
    start, end = sorted((start, end))
    data = encode_utf16(text)
    return [chunk.decode("utf-16-le") for chunk in (data[:start], data[start:end], data[end:])]


def encode_utf16(text):
    return text.encode("utf-16-le")


def get_selected_text(run, result, workspace):
    text = resolve_file(run, result, workspace).read_text(encoding="utf-8")
    return split_at_region(text, get_region(result))[1]


def format_list_row(result):
    """Return the text of `result` in the viewer's list.

    Arguments are substituted first, and then `[a](b)` is displayed as a link with the text `a`.
    """
    message = result["message"]
    text = re.sub(r"\{(\d+)\}", lambda match: message["arguments"][int(match[1])], message["text"])
    return re.sub(r"\[([^\]]*)\]\([^)]+\)", r"\1", text).replace(WORD_JOINER, "")


def format_label(message):
    """Return `message` as the viewer displays it outside a result's message: verbatim."""
    return message["text"].replace(WORD_JOINER, "")


def write_model(directory, name="model.py"):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(SOURCE, encoding="utf-8")


def apply_fix(directory, location, replacement):
    """Return `SOURCE` after the viewer has applied a fix with `location` and `replacement`."""
    write_model(directory)
    context = create_context(source_root=directory)
    context.report(RULE, what="x").with_fix(Fix("Mend it.", location, replacement))
    [edit] = Run(context, check=False).only_result["fixes"][0]["artifactChanges"][0]["replacements"]
    before, _, after = split_at_region(SOURCE, edit["deletedRegion"])
    return before + edit["insertedContent"]["text"] + after


@pytest.mark.parametrize("name", ["model.py", "src/model.py", "my src/modèle é.py", "100%#.py"])
def test_result_opens_its_source_at_the_right_columns(tmp_path, name):
    workspace = tmp_path / "mon projé"
    write_model(workspace, name)
    context = create_context(source_root=workspace)
    column = LINES[3].index("fancy") + 1
    context.report(RULE, what="x", location=Location(name, 4, None, column, column + 8))
    run = Run(context)
    assert resolve_file(run, run.only_result, workspace) == workspace / name
    assert get_selected_text(run, run.only_result, workspace) == "fancy(x)"


def test_multiline_region_is_selected_to_its_end(tmp_path):
    write_model(tmp_path)
    context = create_context(source_root=tmp_path)
    context.report(RULE, what="x", location=Location("model.py", 1, end_line=4))
    run = Run(context)
    assert get_selected_text(run, run.only_result, tmp_path) == "\n".join(LINES[:4])


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("log_path", ["a.sarif", "é 1.sarif", "out dir/a.sarif", ".sarif/a.sarif"])
def test_snapshot_and_source_open_for_any_log_path(tmp_path, log_path, is_moved):
    workspace, ir = tmp_path / "mon projé", ["a", "b"]
    write_model(workspace)
    with create_context(
        logging.DEBUG, output=workspace / log_path, source_root=workspace
    ) as context:
        with context.record_pass("grow", ir=lambda: "\n".join(ir)):
            ir.append("  new")
        context.report(RULE, what="x", location=Location("model.py", 6))
    if is_moved:
        workspace = Path(shutil.move(workspace, tmp_path / "moved"))
    run = Run(workspace / log_path)
    assert [get_selected_text(run, result, workspace) for result in run.results] == [
        "new",
        "return y",
    ]


def test_failed_pass_names_its_snapshot_in_the_markdown(tmp_path):
    context = create_context(output=tmp_path / "a.sarif")
    with pytest.raises(KeyError), context, context.record_pass("lower", ir=lambda: "half done"):
        raise KeyError
    _, last_paragraph = parse_blocks(
        get_markdown(Run(tmp_path / "a.sarif").only_result).rsplit("\n\n", 1)[1][1:-1]
    )[0]
    name = re.fullmatch(r"In pass lower\. Its IR is in (\w+\.ir):1\.", last_paragraph)[1]
    assert [file.read_text() for file in tmp_path.rglob(name)] == ["half done"]


def test_list_row_and_reader_both_give_the_original_text():
    context = create_context()
    context.report(RULE, what=MARKUP_LIKE_TEXT)
    run = Run(context)
    assert (
        format_list_row(run.only_result)
        == RunReader(run.run).get_text(run.only_result)
        == f"Found {MARKUP_LIKE_TEXT}."
    )
    assert sarif.validate(run.log) == []


def test_details_have_sections_diffs_and_graphs_as_markdown_blocks():
    ir = ["graph {", "  %a = f32[1, 3]", "}"]
    with (
        create_context(logging.DEBUG) as context,
        context.record_pass("fold", ir=lambda: "\n".join(ir)) as pass_,
    ):
        with pass_.log_section(logging.INFO, "%s", MARKUP_LIKE_TEXT):
            pass_.info("%s", MARKUP_LIKE_TEXT)
        pass_.with_graph(Graph("a -> {b}", "main"))
        ir[1] = "  %a = ```"
    assert parse_blocks(get_markdown(Run(context).only_result).removesuffix("*In pass fold.*")) == [
        ("p", "Pass 'fold' changed the IR."),
        ("h2", MARKUP_LIKE_TEXT),
        ("p", MARKUP_LIKE_TEXT),
        ("h2", "IR diff"),
        ("code", "@@ -1,3 +1,3 @@\n graph {\n-  %a = f32[1, 3]\n+  %a = ```\n }"),
        ("h2", "Graph: main"),
        ("code", "a -> {b}"),
    ]


def test_stack_has_a_title_and_its_frames_have_names():
    context = create_context()
    context.report(RULE, what="x").with_stack(
        Stack([StackFrame(Location("model.py", 2, function="Net.forward"))])
    )
    [stack] = Run(context).only_result["stacks"]
    assert format_label(stack["message"]) == "Stack"
    [frame] = stack["frames"]
    assert frame["location"]["logicalLocations"][0]["fullyQualifiedName"] == "Net.forward"


def test_titles_of_stacks_flow_locations_and_fixes_have_no_placeholder():
    title, location = "Use {x} in f[0](1)", Location("gone.py", 1)
    context = create_context()
    diagnostic = context.report(RULE, what="x").with_fix(Fix(title, location, ""))
    diagnostic.with_stack(Stack([StackFrame(location)], title))
    diagnostic.with_thread_flow_location(ThreadFlowLocation(Location("gone.py", 1, title), {}, 0))
    run = Run(context)
    [flow_location] = run.only_result["codeFlows"][0]["threadFlows"][0]["locations"]
    for message in (
        run.only_result["fixes"][0]["description"],
        run.only_result["stacks"][0]["message"],
        flow_location["location"]["message"],
    ):
        assert format_label(message) == "Use {{x}} in f[0](1)"
        assert RunReader(run.run).format_message(message) == title


@pytest.mark.parametrize(
    ("location", "state", "expected"),
    [
        (Location("a.py", 1, "Lowered", function="f"), {"x": "f32[1, 3]"}, "Lowered (x=f32[1, 3])"),
        (Location("a.py", 1, function="forward"), {}, "forward"),
        (Location("a.py", 1, logical_name="conv_7"), {"a": 1, "b": "c\nd"}, "conv_7 (a=1, b=c d)"),
        (Location("a.py", 1), {"x": "y" * 999}, "x=" + "y" * 197 + "…"),
    ],
    ids=["message", "function", "node", "long"],
)
def test_flow_location_message_includes_its_title_and_state(location, state, expected):
    context = create_context()
    context.report(RULE, what="x").with_thread_flow_location(ThreadFlowLocation(location, state, 0))
    [flow_location] = Run(context).only_result["codeFlows"][0]["threadFlows"][0]["locations"]
    assert format_label(flow_location["location"]["message"]) == expected


def test_show_prints_the_function_of_a_flow_location_once(tmp_path):
    flow_location = ThreadFlowLocation(Location("a.py", 1, function="forward"), {"x": 1}, 0)
    with create_context(output=tmp_path / "a.sarif") as context:
        context.report(RULE, what="x").with_thread_flow_location(flow_location)
    command = [sys.executable, "-m", "diagnostics", "show", tmp_path / "a.sarif", "-v"]
    assert "a.py:1  forward (x=1)\n" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("location", "old", "new"),
    [
        (Location("model.py", 4, None, 23, 28), "fancy", "plain"),
        (Location("model.py", 6), "        return y", "        return x"),
        (Location("model.py", 6), "        return y", "    return x"),
        (Location("model.py", 2, end_line=4), "\n".join(LINES[1:4]), "    pass"),
        (Location("model.py", 4, None, 1, 1, end_line=5), LINES[3] + "\n", ""),
    ],
    ids=["after emoji", "whole line", "less indented", "several lines", "deletion"],
)
def test_fix_produces_the_expected_source(tmp_path, location, old, new):
    assert apply_fix(tmp_path, location, new) == SOURCE.replace(old, new)


offsets = st.integers(0, len(SOURCE) - 1)


@given(offsets, offsets, st.text(" \t\nx", max_size=12))
def test_any_fix_replaces_exactly_its_region(tmp_path, first_offset, second_offset, text):
    start, end = sorted((first_offset, second_offset))
    (line, column), (end_line, end_column) = (
        (SOURCE.count("\n", 0, offset) + 1, offset - SOURCE.rfind("\n", 0, offset))
        for offset in (start, end)
    )
    location = Location("model.py", line, None, column, end_column, end_line=end_line)
    assert apply_fix(tmp_path, location, text) == SOURCE[:start] + text + SOURCE[end:]
