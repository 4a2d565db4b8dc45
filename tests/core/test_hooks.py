import contextlib
import logging

import pytest

from diagnostics import record_pass
from tests.support import needs
from tests.support.recorded import (
    Run,
    Spy,
    assert_mentions,
    assert_result,
    create_context,
    get_artifact,
    get_markdown,
    get_pass_path,
    get_region,
)


class Program:
    def __init__(self, *lines):
        self.lines = list(lines or ["a = input", "b = relu a", "c = neg b"])

    def format_ir(self):
        return "\n".join(self.lines)

    def verify_ir(self):
        if invalid_nodes := [line.split()[0] for line in self.lines if "bad" in line]:
            raise ValueError(f"node '{invalid_nodes[0]}' is\nmalformed")

    def record_pass(self, name):
        return record_pass(name, ir=self.format_ir, verify=self.verify_ir)


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log.sarif"


def test_ir_is_not_formatted_for_a_successful_pass_at_info():
    spy = Spy()
    with create_context(), record_pass("p", ir=spy, verify=lambda: None):
        pass
    assert spy.calls == 0


def test_change_at_debug_is_a_diff_that_points_at_its_first_line(log_path):
    program = Program()
    with create_context(logging.DEBUG, output=log_path):
        with program.record_pass("idle"):
            pass
        with program.record_pass("fuse"):
            program.lines[1] = "b = gelu a"
    run = Run(log_path)
    assert (run.only_result["ruleId"], get_pass_path(run.only_result).rpartition("/")[2]) == (
        "DIAG001",
        "fuse",
    )
    assert [entry["name"] for entry in run.passes if entry.get("changed")][-1] == "fuse"
    assert "```diff\n@@ -1,3 +1,3 @@\n a = input\n-b = relu a\n+b = gelu a\n" in get_markdown(
        run.only_result
    )
    assert get_region(run.only_result)["startLine"] == 2
    assert (
        log_path.parent / get_artifact(run.only_result)["uri"]
    ).read_text() == program.format_ir()
    assert [entry["changed"] for entry in run.passes] == [False, True]
    assert len(list((log_path.parent / "log.sarif.snapshots").iterdir())) == 2


@pytest.mark.parametrize("lines", [["a = input"], []])
def test_removal_at_the_end_points_inside_the_file(log_path, lines):
    program = Program()
    with create_context(logging.DEBUG, output=log_path), program.record_pass("prune"):
        program.lines = lines
    assert (get_region(Run(log_path).only_result) or {}).get("startLine", 0) == len(lines)


def test_only_the_innermost_pass_that_breaks_the_ir_gets_the_error(log_path):
    program = Program()
    with create_context(output=log_path), program.record_pass("all"):
        with program.record_pass("convert"):
            program.lines[2] = "c = bad b"
        with program.record_pass("later"):
            program.lines[2] = "renamed = bad b"
    result = Run(log_path).only_result
    assert_result(result, "DIAG003", "all/convert", "ValueError: node 'c' is malformed")
    assert (result["level"], get_pass_path(result)) == ("error", "all/convert")
    assert get_region(result)["snippet"]["text"] == "c = bad b"


def test_outer_pass_gets_an_error_if_it_breaks_repaired_ir():
    program = Program()
    with create_context() as context, program.record_pass("outer"):
        with program.record_pass("breaks"):
            program.lines.append("bad")
        with program.record_pass("repairs"):
            program.lines.pop()
        program.lines.append("bad again")
    assert [get_pass_path(result) for result in Run(context).results] == ["outer/breaks", "outer"]


def test_invalid_input_is_reported_once_and_attributed_to_no_pass():
    program = Program("x = bad")
    with create_context() as context:
        with program.record_pass("outer"), program.record_pass("inner"):
            program.lines[0] = "y = bad"
        with program.record_pass("next"):
            pass
    run = Run(context)
    assert_result(run.only_result, "DIAG004", None, "ValueError: node 'x' is malformed")
    assert (run.levels, get_pass_path(run.only_result)) == (["warning"], None)
    assert set(run.statuses.values()) == {"ok"}


def test_failed_pass_is_located_in_code_and_has_an_ir_snapshot(log_path):
    with pytest.raises(KeyError), create_context(output=log_path), Program().record_pass("p"):
        raise KeyError
    run = Run(log_path)
    assert get_artifact(run.only_result)["uri"].endswith("test_hooks.py")
    related = run.only_result["relatedLocations"][0]["physicalLocation"]["artifactLocation"]
    assert related == {"uri": run.passes[0]["irAfter"], "uriBaseId": "LOGDIR"}


def test_invalid_ir_or_verify_callback_adds_a_notification():
    with create_context(logging.DEBUG) as context:
        for _ in range(3):
            with record_pass("p", ir=lambda: 1 / 0, verify="not a function"):
                pass
    run = Run(context)
    assert (run.results, len(run.notification_texts)) == ([], 2)


def test_interrupt_inside_verify_propagates_and_ends_the_pass():
    def interrupt():
        raise KeyboardInterrupt

    with create_context() as context:
        with pytest.raises(KeyboardInterrupt), record_pass("p", verify=interrupt):
            pytest.fail("the pass must not run")
        with record_pass("next"):
            pass
    assert [entry.get("parent") for entry in Run(context).passes] == [None, None]


def test_different_verifier_does_not_reset_the_attribution():
    first, second = Program(), Program()
    with create_context() as context, record_pass("all", verify=lambda: first.verify_ir()):
        with first.record_pass("breaks"):
            first.lines.append("bad")
        with second.record_pass("fine"):
            pass
    assert get_pass_path(Run(context).only_result) == "all/breaks"


def test_pass_that_breaks_the_ir_and_raises_is_named_if_the_outer_pass_continues():
    program = Program()
    with (
        create_context() as context,
        program.record_pass("all"),
        contextlib.suppress(KeyError),
        program.record_pass("half-done"),
    ):
        program.lines.append("bad")
        raise KeyError
    run = Run(context)
    assert run.levels == ["warning", "error"]
    assert (run.rule_ids[1], "'half-done'" in run.texts[1]) == ("DIAG003", True)


def test_string_instead_of_a_callback_adds_a_notification():
    with create_context() as context, record_pass("a", ir="the IR"):
        pass
    run = Run(context)
    assert run.notification_ids == ["DIAG903"]
    assert_mentions(run.notification_texts[0], "ir", "str")


@pytest.mark.parametrize(
    "to_bool", [bool, lambda value: needs.require_module("numpy").bool_(value)]
)
def test_verifier_that_returns_false_fails_the_pass(to_bool):
    program = ["a = input", "output a"]
    with create_context() as context, record_pass("all"):
        with record_pass("prune", verify=lambda: to_bool(len(program) == 2)):
            del program[0]
    assert_result(Run(context).only_result, "DIAG003", "all/prune", "verify()", "False")


@pytest.mark.parametrize("return_value", [None, [], 0, True])
def test_any_other_return_value_of_a_verifier_means_valid(return_value):
    with create_context() as context, record_pass("a", verify=lambda: return_value):
        pass
    assert Run(context).results == []


def test_each_member_of_a_verifier_exception_group_is_in_the_log():
    errors = []

    def verify():
        if errors:
            raise ExceptionGroup("semantic errors", errors)

    with create_context() as context, record_pass("dce", verify=verify):
        errors += [ValueError("%17 is undefined"), ExceptionGroup("more", [KeyError("%18")])]
    result = Run(context).only_result
    assert_result(result, "DIAG003", "dce", "ValueError: %17 is undefined")
    assert "KeyError: '%18'" in get_markdown(result)
