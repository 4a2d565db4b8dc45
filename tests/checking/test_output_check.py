import concurrent.futures
import math
import random
import sys
import time

import pytest

from diagnostics import DiagnosticOptions, Level, record_pass, report
from tests.support.recorded import (
    RULE,
    Run,
    Spy,
    create_context,
    get_artifact,
    get_markdown,
    get_pass_path,
    get_region,
)


class Program:
    def __init__(self, value=1.0):
        self.value = value

    def run(self):
        if isinstance(self.value, Exception):
            raise self.value
        return self.value

    def record_checked_pass(self, name, **keywords):
        return record_pass(name, outputs=self.run, **keywords)


def get_mismatch_text(before, after, **options):
    """Return the logged mismatch of a pass that changes the output from `before` to `after`, or
    None.
    """
    program = Program(before)
    with create_context(**options) as context, program.record_checked_pass("p"):
        program.value = after
    texts = Run(context).texts
    return texts[0].removeprefix("Pass 'p' changed the outputs: ") if texts else None


def test_changed_output_or_new_exception_is_an_error_of_the_pass():
    assert get_mismatch_text(1.0, 1.0 + 1e-12) is None
    assert (
        get_mismatch_text({"y": 1.0}, {"y": 1.5})
        == "output['y'] was 1.0 and is now 1.5 (off by 0.5)"
    )
    assert get_mismatch_text(1, KeyError("x")) == "the program now raises KeyError: 'x'"


def test_tolerances_come_from_the_options():
    assert get_mismatch_text(100.0, 101.0, rtol=0.02) is None
    assert get_mismatch_text(1.0, 1.0 + 1e-12, rtol=0, atol=0)
    for invalid_rtol in -1, math.nan:
        with pytest.raises(ValueError, match="rtol must be 0 or more"):
            DiagnosticOptions(rtol=invalid_rtol)


def test_matching_run_records_the_statistics_of_its_checks():
    program = Program((1.0, "text"))
    with create_context() as context:
        for index in range(1, 4):
            with program.record_checked_pass("p"):
                program.value = 1 + index * 2**-40, "text"
    counts = {"agreed": 3, "differed": 0, "unchecked": 0, "passes": 3}
    sizes = {"outputs": 2, "inputSets": 1, "largestDifference": 2**-40, "threshold": 1e-7}
    row = {"name": "record_pass(outputs=)", "reference": "its input", "checked": 3, "total": 3}
    row |= {"error": pytest.approx(2**-40), "threshold": 1e-7}
    assert Run(context).bag["checks"] == counts | sizes | {"stages": [row]}


@pytest.mark.parametrize(
    ("after", "same", "message"),
    [
        ([2, 1], lambda a, b: a.sort() or b.sort() or a == b, None),
        ([2, 3], lambda a, b: set(a) == set(b), "[1, 2] and is now [2, 3] (same() says"),
        ([1, 2], lambda a, b: False, "differ from one call to the next"),
        ([1, 2], lambda a, b: 1 / 0, "same() raised ZeroDivisionError"),
        ([1, 2], lambda a, b: None, "same() returned None"),
    ],
)
def test_users_same_decides_and_gets_copies(after, same, message):
    program, original = Program([1, 2]), list(after)
    with create_context() as context, program.record_checked_pass("p", same=same):
        program.value = after
    texts = Run(context).texts
    assert message in texts[0] if message else texts == []
    assert after == original


def run_lowering(program, output):
    """Run passes whose IR cannot be run from 'a' until 'd', which leaves `output`."""
    with program.record_checked_pass("first"):
        pass
    with record_pass("a"):
        program.value = ValueError("half lowered")
    for name in "bc":
        with program.record_checked_pass(name):
            pass
    with program.record_checked_pass("d"):
        program.value = output


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (1.0, None),
        (2.0, "A pass from 'a' to 'd' changed the outputs: output was 1.0 and is now 2.0"),
        (ValueError("half lowered"), "The outputs were not checked around passes 'b', 'c' and 'd'"),
    ],
)
def test_passes_that_cannot_be_run_are_checked_as_a_range(output, expected):
    with create_context() as context:
        run_lowering(Program(), output)
    run = Run(context)
    assert (
        run.only_result["message"]["text"].startswith(expected) if expected else run.results == []
    )


def test_next_program_is_not_compared_with_the_previous_programs_output():
    program = Program()
    with create_context() as context:
        for start, end in (1.0, 1.0), (ValueError("unparsed"), 5.0):
            program.value = start
            with program.record_checked_pass("parse"):
                pass
            with program.record_checked_pass("lower"):
                program.value = end
    assert Run(context).only_result["ruleId"] == "DIAG007"


@pytest.mark.parametrize("reproducers", [True, False])
def test_caret_is_on_a_changed_line_or_on_no_line_of_the_ir(reproducers, tmp_path):
    lines, log = ["call half_1", "sdiv"], tmp_path / "log.sarif"
    checks = {"ir": lambda: "\n".join(lines), "outputs": lambda: {"half_1": lines[1]}}
    with create_context(output=log, reproducers=reproducers), record_pass("p", **checks):
        lines[1] = "sar"
    result = Run(log).only_result
    assert get_artifact(result)["uri"].endswith(".ir") == reproducers
    if reproducers:
        assert get_region(result)["startLine"] == 2
        assert "-sdiv\n+sar" in get_markdown(result)
        directory = tmp_path / result["properties"]["reproducer"]
        assert (directory / "input.ir").read_text() == "call half_1\nsdiv"
        assert (directory / "outputs-before.txt").read_text() == "{'half_1': 'sdiv'}\n"
        assert (directory / "outputs-after.txt").read_text() == "{'half_1': 'sar'}\n"


def test_internal_error_is_a_warning_and_does_not_fail_the_pass(monkeypatch):
    monkeypatch.setattr("diagnostics.checking.baseline.compare", None)
    with create_context() as context, Program().record_checked_pass("p"):
        pass
    run = Run(context)
    assert "the check itself raised TypeError" in run.texts[0]
    assert run.statuses == {"p": "ok"}


def test_in_place_mutation_is_detected():
    program = Program([1, 2])
    with create_context() as context, program.record_checked_pass("p"):
        program.value[0] = 5
    assert Run(context).only_result["ruleId"] == "DIAG006"


def test_each_failing_pass_is_reported_once_and_its_parent_is_not():
    program = Program()
    with create_context() as context, program.record_checked_pass("all"):
        for name, value in ("a", 1.0), ("b", 2.0), ("c", 2.0), ("d", 3.0):
            with program.record_checked_pass(name):
                program.value = value
    run = Run(context)
    assert list(map(get_pass_path, run.results)) == ["all/b", "all/d"]
    assert [name for name, status in run.statuses.items() if status != "ok"] == ["b", "d"]


@pytest.mark.parametrize("is_first", [True, False])
def test_outer_pass_is_reported_for_a_change_outside_its_children(is_first):
    program = Program()
    with create_context() as context, program.record_checked_pass("outer"):
        program.value += is_first
        with program.record_checked_pass("inner"):
            program.value += 10
        program.value += not is_first
    assert list(map(get_pass_path, Run(context).results)) == ["outer/inner", "outer"]


def test_pass_during_an_incomplete_edit_is_checked_by_its_parent():
    program = Program()
    with create_context() as context, program.record_checked_pass("outer"):
        program.value = ValueError("half done")
        with program.record_checked_pass("inner"):
            pass
        program.value = 1.0
    assert Run(context).results == []


def test_broken_ir_is_one_error_though_it_cannot_be_run_either():
    program = Program()
    with (
        create_context() as context,
        program.record_checked_pass("outer"),
        program.record_checked_pass("inner", verify=program.run),
    ):
        program.value = ValueError("no such node")
    assert Run(context).only_result["ruleId"] == "DIAG003"


@pytest.mark.parametrize(
    ("outputs", "reason"),
    [
        (random.Random(0).random, "the outputs differ from one call to the next"),
        (lambda: 1 / 0, "before the pass, outputs() raises ZeroDivisionError: division by zero"),
        (lambda: None, "outputs() returned None, so there is nothing to compare"),
        (object, "outputs of type <object> do not define __eq__ (pass same= to record_pass)"),
        (lambda: math.nan, "the outputs have no finite value, so any change would go unseen"),
    ],
)
def test_incomparable_outputs_give_one_warning_that_names_each_pass(outputs, reason):
    with create_context() as context:
        for name in "ab":
            with record_pass(name, outputs=outputs):
                pass
    run = Run(context)
    assert run.texts[0] == f"The outputs were not checked around passes 'a' and 'b': {reason}."
    assert [result["ruleId"] for result in run.results] == ["DIAG007", "DIAG009"]


def test_running_the_program_changes_neither_the_log_nor_the_random_state():
    def outputs():
        with record_pass("interpret"):
            report(RULE, what="noise", level=Level.ERROR)
        return random.random() * 0

    random.seed(1)
    with create_context() as context, record_pass("p", outputs=outputs):
        random_value = random.random()
    assert (random_value, random.random()) == (lambda r: (r.random(), r.random()))(random.Random(1))
    assert (Run(context).results, Run(context).statuses) == ([], {"p": "ok"})


def test_program_is_run_twice_for_a_correct_pass_and_never_outside_a_context():
    outputs = Spy()
    with record_pass("p", outputs=outputs):
        pass
    with create_context(), record_pass("p", outputs=outputs):
        pass
    assert outputs.calls == 2


async def compare_asynchronously(before, after):
    return False


@pytest.mark.parametrize(
    "same",
    [
        lambda before, after: [False],
        lambda before, after: (False, "why"),
        lambda before, after: (a == b for a, b in zip(before, after, strict=True)),
        lambda before, after: NotImplemented,
        compare_asynchronously,
    ],
)
def test_always_truthy_result_of_same_is_not_a_match(same):
    program = Program([1])
    with create_context() as context, program.record_checked_pass("p", same=same):
        program.value = [2]
    assert Run(context).texts[0].endswith("and not True or False.")


def test_programs_under_different_parent_passes_are_not_compared():
    program = Program()
    with create_context() as context:
        with record_pass("kernel_a"), program.record_checked_pass("fold"):
            pass
        program.value = ValueError("not inlined yet")
        with record_pass("kernel_b"), program.record_checked_pass("inline"):
            program.value = 14.0
    assert Run(context).only_result["ruleId"] == "DIAG007"


def test_random_numbers_of_another_thread_do_not_repeat():
    values = []
    with concurrent.futures.ThreadPoolExecutor(1) as executor:

        def draw_in_other_thread():
            values.append(executor.submit(random.getrandbits, 64).result())
            return 1

        with create_context(), record_pass("fold", outputs=draw_in_other_thread):
            pass
        draw_in_other_thread()
    assert len(set(values)) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs the CPU clock of each thread")
def test_idle_thread_does_not_prevent_restoring_the_random_state():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        time.sleep(0.05)
        random.seed(1)
        with create_context(), record_pass("fold", outputs=lambda: random.random() * 0):
            pass
    assert random.random() == random.Random(1).random()
