"""The fast path of a dropped message behaves the same in C and in Python."""

import copy
import functools
import gc
import inspect
import logging
import os
import pickle
import subprocess
import sys
import textwrap
import tracemalloc
import typing
import weakref
from unittest import mock

import attrs
import pytest

from diagnostics import Diagnostic, LazyString
from diagnostics.core.quiet import HAS_C_EXTENSION
from tests.support.programs import run_command
from tests.support.recorded import RULE, create_context

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "exception": 40, "critical": 50}


@attrs.define
class DiagnosticWithField(Diagnostic):
    node: str = ""


@attrs.define(repr=False)
class UppercaseString(LazyString):
    text: str

    def __attrs_post_init__(self):
        LazyString.__init__(self, str.upper, self.text)


def test_expected_implementation_is_loaded():
    expected = os.environ.get("EXPECTED_QUIET_PATH")
    command = [sys.executable, "-m", "diagnostics", "--version"]
    output = run_command(*command).stdout
    assert f"quiet path in {expected or ('C' if HAS_C_EXTENSION else 'Python')})" in output
    assert (type(vars(Diagnostic)["debug"]) is not type(run_command)) == HAS_C_EXTENSION


@pytest.mark.parametrize("cls", [Diagnostic, DiagnosticWithField])
@pytest.mark.parametrize("verbosity", [-(10**30), 0, 10, 11, 30, 50, 51, 10**30])
def test_each_method_admits_what_logging_would(cls, verbosity):
    with create_context(verbosity):
        diagnostic = cls(RULE)
    for name, level in LEVELS.items():
        getattr(diagnostic, name)("%s", name)
        diagnostic.log(level, "%s", name, markdown=True)
        with diagnostic.log_section(level, name) as target:
            assert target is None
    admitted = [name for name, level in LEVELS.items() if level >= verbosity]
    expected = [line for name in admitted for line in (name, name, f"## {name}")]
    assert diagnostic.additional_messages == expected


def test_unusual_arguments_fall_back_to_python():
    diagnostic = Diagnostic(RULE)
    diagnostic.debug(message="dropped")
    diagnostic.info(message="by name")
    diagnostic.log(level=logging.INFO, message="both by name")
    diagnostic.log("warning", "a level's name")
    diagnostic.log(10**30, "huge")
    diagnostic.log(-(10**30), "tiny")
    assert diagnostic.additional_messages == ["by name", "both by name", "a level's name", "huge"]
    for function in diagnostic.debug, functools.partial(diagnostic.log, 0), LazyString:
        with pytest.raises(TypeError):
            function()
    with pytest.raises(AttributeError):
        vars(Diagnostic)["debug"](object(), "no diagnostic")


def test_dropped_section_propagates_an_exception():
    with pytest.raises(KeyError), Diagnostic(RULE).log_section(logging.DEBUG, "title"):
        raise KeyError


def test_methods_keep_their_signatures_docstrings_and_types():
    bound = Diagnostic(RULE).debug
    assert list(inspect.signature(bound).parameters) == ["message", "args", "options"]
    assert inspect.isfunction(Diagnostic.debug)
    assert inspect.ismethod(bound)
    assert (bound.__name__, bound.__doc__) == ("debug", "Add a log message at DEBUG.")
    assert typing.get_type_hints(bound)["message"] is object
    assert pickle.loads(pickle.dumps(Diagnostic.debug)) is Diagnostic.debug
    assert list(inspect.signature(LazyString).parameters) == ["function", "args", "kwargs"]
    assert LazyString.__doc__.startswith("Calls `function")


def test_override_is_called_for_a_dropped_message():
    messages = []

    class OverridingDiagnostic(Diagnostic):
        def debug(self, message, *args):
            messages.append(message)
            super().debug(message, *args)

    @attrs.define
    class DerivedDiagnostic(OverridingDiagnostic):
        node: str = ""

    DerivedDiagnostic(RULE).debug("dropped")
    assert messages == ["dropped"]


def test_methods_can_be_mocked():
    diagnostic = DiagnosticWithField(RULE)
    with mock.patch.object(Diagnostic, "debug", autospec=True) as debug:
        diagnostic.debug("%s", 1)
    debug.assert_called_once_with(diagnostic, "%s", 1)
    diagnostic.info("restored")
    assert diagnostic.additional_messages == ["restored"]
    mock_diagnostic = mock.create_autospec(Diagnostic, instance=True)
    mock_diagnostic.debug("alone")
    with pytest.raises(TypeError):
        mock_diagnostic.debug()


@pytest.mark.parametrize(
    "copy_value", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_lazy_strings_can_be_copied_and_subclassed(copy_value):
    assert str(copy_value(LazyString(int, "11", base=2))) == "3"
    assert f"{copy_value(LazyString(str, 7)):>2}" == " 7"
    assert str(UppercaseString("gelu")) == "GELU"


def test_lazy_string_accepts_any_keyword():
    assert str(LazyString(dict, function=1, self=2)) == "{'function': 1, 'self': 2}"


def test_cycle_through_a_lazy_string_is_collected():
    class Node:
        pass

    node = Node()
    node.label, reference = LazyString(repr, node, key=node), weakref.ref(node)
    del node
    gc.collect()
    assert reference() is None


def test_no_memory_or_references_leak():
    diagnostic, value = DiagnosticWithField(RULE), object()

    def log_messages():
        for _ in range(5000):
            lazy = LazyString(format, value, spec=value)
            lazy.__init__(repr, value)
            diagnostic.debug("%s", lazy, extra=value)
            functools.partial(diagnostic.log, "debug")(value, value, extra=value)
            with diagnostic.log_section(logging.DEBUG, value):
                diagnostic.info("%.0s", UppercaseString("x"), markdown=False)
            diagnostic.additional_messages.clear()

    tracked = (
        value,
        diagnostic,
        LazyString,
        UppercaseString,
        Diagnostic.info,
        diagnostic.log_section(0, ""),
    )
    tracemalloc.start()
    try:
        log_messages()
        before = list(map(sys.getrefcount, tracked)), tracemalloc.get_traced_memory()[0]
        log_messages()
        after = list(map(sys.getrefcount, tracked)), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert after[0] == before[0]
    # Leaking the smallest object in each iteration would add 80,000 bytes.
    assert after[1] - before[1] < 20_000


def test_dropped_section_supports_exit_stack_without_the_c_module(tmp_path):
    code = """
        import contextlib, logging, sys
        sys.modules["diagnostics.core._quiet"] = None
        from diagnostics import Diagnostic, Rule
        section = Diagnostic(Rule("X1", "x", "x")).log_section(logging.DEBUG, "Details")
        with contextlib.ExitStack() as stack:
            assert stack.enter_context(section) is None
            raise SystemExit(7)
    """
    assert subprocess.call([sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path) == 7


def test_dropped_section_does_not_decrement_the_refcount_of_none():
    diagnostic, before = Diagnostic(RULE), sys.getrefcount(None)
    for _ in range(2000):
        with diagnostic.log_section(logging.DEBUG, "Details"):
            pass
    assert sys.getrefcount(None) > before - 500


def test_guarded_methods_support_weak_references():
    method = vars(Diagnostic)["debug"]
    assert weakref.ref(method)() is method


def test_concurrent_subinterpreters_use_the_same_implementation_as_the_main_interpreter():
    method_type_name = type(vars(Diagnostic)["debug"]).__name__
    worker_code = f"""
from diagnostics import Diagnostic, LazyString, Rule

assert type(vars(Diagnostic)["debug"]).__name__ == {method_type_name!r}
diagnostic = Diagnostic(Rule("X1", "x", "x"))
for _ in range(1000):
    diagnostic.debug("%s", LazyString(divmod, 1, 0))
diagnostic.info("%s", LazyString(str, 3))
assert diagnostic.additional_messages == ["3"]
"""
    program = """
import sys
from concurrent.futures import InterpreterPoolExecutor

with InterpreterPoolExecutor(2) as pool:
    for future in [pool.submit(exec, sys.argv[1], {}) for _ in range(4)]:
        future.result()

exec(sys.argv[1], {})  # The main interpreter, after the subinterpreters are finalized.
"""
    process = run_command(sys.executable, "-c", program, worker_code)
    assert (process.returncode, process.stderr) == (0, "")
