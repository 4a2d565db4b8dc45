import contextlib
import runpy
from pathlib import Path

import pytest

from diagnostics import Location, locate
from tests.support.recorded import RULE, Run, create_context, get_artifact, get_markdown, get_region


def test_locate_supports_paths_functions_and_exceptions():
    assert locate(Path("a.py")) == Location(Path("a.py"))
    assert (locate(Run.__init__).function, locate(Run).function) == ("Run.__init__", "Run")
    with pytest.raises(KeyError) as raised:
        raise KeyError
    assert (locate(raised.value).uri, locate(raised.value).line) == (__file__, raised.tb.tb_lineno)
    assert locate(object()) is None


def test_special_method_precedes_a_base_class_locator_and_may_defer():
    class Base: ...

    class Node(Base):
        def __init__(self, line):
            self.line = line

        def __diagnostic_location__(self):
            return Location("model.py", self.line) if self.line else NotImplemented

    locate.register(Base, lambda node: Location("base.py"))
    assert (locate(Node(3)), locate(Node(None))) == (Location("model.py", 3), Location("base.py"))


def test_location_without_a_file_uses_the_caller():
    with create_context() as context:
        context.report(RULE, what="x", location=Location(logical_name="layers.0"))
    result = Run(context).only_result
    assert get_artifact(result)["uri"].endswith("test_locations.py")
    assert get_markdown(result).endswith("*In node layers.0.*")


def test_unlocatable_value_adds_a_notification():
    class RaisingLocator:
        def __diagnostic_location__(self):
            raise ValueError

    with create_context() as context:
        for value in RaisingLocator(), 7:
            context.report(RULE, what="x", location=value)
    run = Run(context)
    assert (
        get_artifact(run.only_result)["uri"].endswith("test_locations.py"),
        len(run.notification_texts),
    ) == (
        True,
        2,
    )


def test_source_is_read_again_after_an_edit(tmp_path):
    path = tmp_path / "model.py"
    for line in "raise KeyError(1)", "raise ValueError('the new and longer line')":
        path.write_text(f"{line}\n")
        with contextlib.suppress(Exception), create_context(source_root=tmp_path) as context:
            runpy.run_path(str(path))
        assert get_region(Run(context).only_result)["snippet"]["text"] == line
        assert f"    {line}\n" in get_markdown(Run(context).only_result)
