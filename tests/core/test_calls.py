import functools
import inspect
import logging

import attrs
import pytest

from diagnostics import (
    Diagnostic,
    Level,
    RuntimeErrorWithDiagnostic,
    current_diagnostic,
    diagnose_call,
)
from tests.support.recorded import CALL, Run, assert_result, create_context, get_markdown


@diagnose_call(CALL)
def lower(fn, *args, opset=18):
    """Lowers."""
    return [fn]


def test_function_is_called_unrecorded_without_a_context():
    assert lower(fn=1) == [1]
    assert (lower.__name__, lower.__doc__) == ("lower", "Lowers.")
    assert str(inspect.signature(lower)) == "(fn, *args, opset=18)"


def test_summaries_alone_make_a_result_only_at_debug():
    counts = []
    for verbosity in logging.DEBUG, logging.INFO, logging.WARNING:
        with create_context(verbosity) as context:
            lower("Add", 2, opset=17)
        [call] = context.diagnostics
        counts.append((len(Run(context).results), call.additional_messages))
    summaries = ["lower(fn='Add', 2, opset=17)", "Returned ['Add']"]
    assert counts == [(1, summaries), (0, summaries), (0, [])]


def test_arguments_are_not_summarized_above_info():
    with create_context(logging.WARNING):
        assert diagnose_call(CALL, format_argument=pytest.fail)(abs)(-1) == 1


def test_context_comes_from_the_first_argument_before_the_current_one():
    explicit_context = create_context()

    class Exporter:
        diagnostic_context = explicit_context

        @diagnose_call(CALL)
        def export(self):
            lower("nested")

    with create_context() as current:
        lower(explicit_context)
        lower(fn=explicit_context)
        Exporter().export()
        diagnose_call(CALL)(functools.partial(id, explicit_context))()
    assert [entry["name"] for entry in Run(explicit_context).passes] == [
        "lower",
        "lower",
        "Exporter.export",
        "lower",
        "id",
    ]
    assert current.diagnostics == []


def test_first_argument_whose_getattr_raises_is_not_a_context():
    class RaisingGetattr:
        def __getattr__(self, name):
            raise RuntimeError(name)

    with create_context() as context:
        lower(RaisingGetattr())
    assert len(context.diagnostics) == 1


def test_builtins_classes_and_class_members_can_be_decorated():
    class Tools:
        @diagnose_call(CALL)
        @classmethod
        def make(cls):
            return cls

    with create_context(logging.DEBUG) as context:
        assert diagnose_call(CALL)(max)(1, 2) == 2
        assert diagnose_call(CALL)(functools.partial(pow, 2))(3) == 8
        assert diagnose_call(CALL)(dict)(a=1) == {"a": 1}
        assert Tools.make() is Tools
    assert [entry["name"] for entry in Run(context).passes] == ["max", "pow", "dict", "Tools.make"]


def test_call_that_returns_at_error_raises():
    @diagnose_call(CALL)
    def check():
        current_diagnostic().level = Level.WARNING

    with create_context():
        check()
    with (
        pytest.raises(RuntimeErrorWithDiagnostic),
        create_context(warnings_as_errors=True) as context,
    ):
        check()
    run = Run(context)
    assert (run.levels, run.statuses) == (["error"], {"check": "failed"})


def test_failed_call_retains_its_rule_message_and_arguments():
    @attrs.define
    class CustomDiagnostic(Diagnostic):
        note: str = ""

    def format_message(function, node):
        return f"Lowering {node}"

    @diagnose_call(
        CALL, diagnostic_type=CustomDiagnostic, diagnostic_message_formatter=format_message
    )
    def fail(node):
        raise KeyError(node)

    with pytest.raises(KeyError), create_context() as context:
        fail("n1")
    result = Run(context).only_result
    assert (result["ruleId"], type(context.diagnostics[0])) == ("T002", CustomDiagnostic)
    assert_result(result, "T002", "fail", "KeyError: 'n1'", "Lowering n1")
    assert "fail(node='n1')" in get_markdown(result)


def test_callbacks_that_raise_only_add_notifications():
    def raise_error(*args):
        raise ValueError

    @attrs.define
    class RequiredFieldDiagnostic(Diagnostic):
        node: str = attrs.field(kw_only=True)

    decorate = diagnose_call(
        CALL,
        diagnostic_type=RequiredFieldDiagnostic,
        format_argument=raise_error,
        diagnostic_message_formatter=raise_error,
    )
    with create_context() as context:
        assert decorate(lambda x: -x)(-2) == 2
    assert context.diagnostics[0].additional_messages == ["<lambda>(x=<int>)", "Returned <int>"]
    assert len(Run(context).notification_texts) == 3


def test_wrong_arguments_raise_the_original_type_error():
    with pytest.raises(TypeError, match="missing 1 required"), create_context():
        lower()


def test_call_with_a_disabled_rule_is_not_recorded():
    with create_context(rule_levels={"call": None}) as context:
        assert lower(1) == [1]
    assert Run(context).passes == []


def test_arguments_beyond_the_limit_are_counted():
    with create_context() as context:
        lower(*range(100), opset=1)
    assert context.diagnostics[0].additional_messages[0].endswith(" 31, ... 69 more)")


def test_missing_rule_is_rejected():
    with pytest.raises(TypeError, match="function len"):
        diagnose_call(len)


def test_getattr_of_the_first_argument_is_never_called():
    class Tree(dict):
        def __getattr__(self, name):
            return self.setdefault(name, Tree())

    tree, context_owner, context = Tree(), Tree(), create_context()
    context_owner.diagnostic_context = context
    for argument in tree, tree, context_owner:
        lower(argument)
    assert (tree, len(context.diagnostics)) == ({}, 1)


def test_stop_iteration_from_next_is_not_a_failure():
    class Nodes:
        def __iter__(self):
            return self

        @diagnose_call(CALL)
        def __next__(self):
            raise StopIteration

    with create_context() as context:
        assert list(Nodes()) == []
    assert Run(context).statuses == {"Nodes.__next__": "ok"}
