import copy
import logging
import pickle
import sys
import threading

import attrs
import pytest

from diagnostics import Diagnostic, LazyString, Level, Location, RuntimeErrorWithDiagnostic
from tests.support.recorded import (
    RULE,
    Run,
    Spy,
    create_context,
    get_markdown,
    get_region,
    parse_blocks,
)


@attrs.define
class NodeDiagnostic(Diagnostic):
    node: str = ""

    def __attrs_post_init__(self):
        self.node = self.node.upper()


def test_dropped_message_never_calls_its_lazy_string():
    spy, diagnostic = Spy(), Diagnostic(RULE)
    diagnostic.debug("%s", LazyString(spy))
    diagnostic.debug(LazyString(spy))
    diagnostic.log(logging.INFO - 1, LazyString(spy))
    with diagnostic.log_section(logging.DEBUG, LazyString(spy)):
        pass
    assert (spy.calls, diagnostic.additional_messages) == (0, [])


def test_admitted_message_is_formatted_once_during_the_call():
    spy, shape = Spy(), [1]
    with create_context() as context:
        diagnostic = context.report(RULE, what="x")
        diagnostic.info("%s %s", LazyString(spy), shape)
        shape.append(2)
    assert "built [1]" in get_markdown(Run(context).only_result)
    assert spy.calls == 1


@pytest.mark.parametrize("method", ["debug", "info", "warning", "error", "critical"])
def test_each_method_has_the_level_of_its_name(method):
    level = getattr(logging, method.upper())
    for verbosity, expected in (level, ["x"]), (level + 1, []):
        with create_context(verbosity):
            diagnostic = Diagnostic(RULE)
        getattr(diagnostic, method)("x")
        assert diagnostic.additional_messages == expected
        assert diagnostic.isEnabledFor(level) is bool(expected)


def test_sections_nest_and_a_dropped_title_adds_no_depth():
    diagnostic = Diagnostic(RULE)
    with diagnostic.log_section(logging.INFO, "Outer %d", 1):
        with diagnostic.log_section(logging.DEBUG, "Dropped"):
            diagnostic.info("kept")
            with diagnostic.log_section(logging.INFO, "Inner"):
                diagnostic.debug("dropped")
    with diagnostic.log_section(logging.INFO, "Next"):
        pass
    assert diagnostic.additional_messages == ["## Outer 1", "kept", "### Inner", "## Next"]


@pytest.mark.parametrize("level", [logging.DEBUG, logging.INFO])
def test_section_propagates_an_exception(level):
    diagnostic = Diagnostic(RULE)
    with pytest.raises(KeyError), diagnostic.log_section(level, "Title") as target:
        raise KeyError(target)
    with diagnostic.log_section(logging.INFO, "Next"):
        assert diagnostic.additional_messages[-1] == "## Next"


def test_deeply_nested_sections_are_headings():
    def nest_sections(depth):
        with diagnostic.log_section(logging.INFO, "S%d", depth):
            if depth < 8:
                nest_sections(depth + 1)

    with create_context() as context:
        diagnostic = context.report(RULE, what="x")
        nest_sections(1)
    tags = [tag for tag, _ in parse_blocks(get_markdown(Run(context).only_result))]
    assert tags == ["p", "h2", "h3", "h4", "h5", "h6", "h6", "h6", "h6"]


def test_source_exception_is_set_even_if_its_section_is_dropped():
    diagnostic, error = Diagnostic(RULE), ValueError("boom")
    diagnostic.log_source_exception(logging.DEBUG, error)
    assert diagnostic.source_exception is error
    assert (diagnostic.additional_messages, diagnostic.stacks) == ([], [])


def test_source_exception_shows_causes_groups_and_a_stack():
    diagnostic = Diagnostic(RULE)
    try:
        try:
            raise KeyError("root")
        except KeyError as cause:
            raise ExceptionGroup("many", [ValueError("member")]) from cause
    except ExceptionGroup as error:
        diagnostic.log_source_exception(logging.ERROR, error)
    title, text = diagnostic.additional_messages
    assert title == "## Exception log"
    assert text.index("KeyError: 'root'") < text.index("ValueError: member")
    assert diagnostic.stacks[0].frames[0].location.uri == __file__


def test_verbosity_is_fixed_at_construction():
    before = Diagnostic(RULE)
    with create_context(logging.DEBUG):
        inside = Diagnostic(RULE)
        assert not before.isEnabledFor(logging.DEBUG)
    assert inside.isEnabledFor(logging.DEBUG)


def test_stack_is_recorded_only_at_debug():
    with create_context(logging.DEBUG):
        diagnostic, line = NodeDiagnostic(RULE), sys._getframe().f_lineno
    top = diagnostic.stacks[0].frames[0].location
    assert (top.uri, top.line) == (__file__, line)
    assert Diagnostic(RULE).stacks == []


def test_subclass_needs_no_hook_and_compares_by_identity():
    first, second = (NodeDiagnostic(RULE, Level.NOTE, "m", "n1") for _ in range(2))
    first.info("x")
    assert (first.node, first.level, first.additional_messages) == ("N1", Level.NOTE, ["x"])
    assert NodeDiagnostic(RULE) != NodeDiagnostic(RULE)
    assert len({first, second}) == 2


def test_level_defaults_to_the_rule_level():
    assert Diagnostic(RULE).level is Level.WARNING
    assert Diagnostic(*RULE.format(Level.ERROR, what="x")).level is Level.ERROR
    assert Diagnostic(RULE, logging.CRITICAL).level is Level.ERROR


def test_python_call_stack_starts_at_the_caller():
    def record_caller_stack(diagnostic):
        return diagnostic.record_python_call_stack(frames_to_skip=1)

    diagnostic = Diagnostic(RULE)
    stack, line = record_caller_stack(diagnostic), sys._getframe().f_lineno
    assert stack.frames[0].location.line == diagnostic.locations[0].line == line


def test_python_call_becomes_a_code_flow_step():
    with create_context() as context:
        context.report(RULE, what="x").record_python_call(get_region, {"opset": 18}, "Lowered.")
    [flow_location] = Run(context).only_result["codeFlows"][0]["threadFlows"][0]["locations"]
    assert flow_location["state"] == {"opset": {"text": "18"}}
    assert flow_location["location"]["message"] == {"text": "Lowered. (opset=18)"}
    line = flow_location["location"]["physicalLocation"]["region"]["startLine"]
    assert line == get_region.__code__.co_firstlineno


def test_pickle_preserves_the_content_and_omits_the_exception():
    with create_context() as context:
        diagnostic = NodeDiagnostic(RULE, Level.ERROR, LazyString(lambda: "lazy"), "n1")
        diagnostic.with_location(Location("a.py", 3)).info("**b**", markdown=True)
        diagnostic.properties["lock"] = threading.Lock()
        diagnostic.source_exception = ValueError(threading.Lock())
        context.log(diagnostic)
    error = pickle.loads(pickle.dumps(RuntimeErrorWithDiagnostic(diagnostic)))
    unpickled = error.diagnostic
    assert (str(error), type(unpickled), unpickled.node) == ("lazy", NodeDiagnostic, "N1")
    assert unpickled.source_exception is None
    with create_context() as other_context:
        other_context.log(unpickled)
    assert Run(other_context).results == Run(context).results
    assert copy.copy(diagnostic).additional_messages == ["**b**"]


def test_messages_reach_the_logger_only_if_a_handler_is_attached_to_it(caplog):
    diagnostic = Diagnostic(RULE)
    with caplog.at_level(logging.DEBUG):
        diagnostic.error("not forwarded")
    assert caplog.records == []
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    diagnostic.logger.addHandler(handler)
    try:
        diagnostic.info("100%% of %s", "it", extra={"node": 7})
        diagnostic.debug("dropped")
    finally:
        diagnostic.logger.removeHandler(handler)
    [record] = records
    assert (record.getMessage(), record.node, record.pathname) == ("100% of it", 7, __file__)


def test_sarif_result_includes_the_log_messages():
    diagnostic = Diagnostic(RULE, Level.NONE, "Hello.")
    diagnostic.info("more")
    result = diagnostic.sarif()
    assert (result.rule_id, result.level, result.kind) == ("T001", "none", "informational")
    assert result.message.markdown == "Hello.\n\nmore"


@pytest.mark.parametrize("locations", [Location("a.py"), (Location("a.py"),), [Location("a.py")]])
def test_locations_are_copied_to_a_new_list(locations):
    before = copy.deepcopy(locations)
    diagnostic = Diagnostic(RULE, locations=locations).with_location("b.py")
    assert (diagnostic.locations, locations) == ([Location("a.py"), Location("b.py")], before)
