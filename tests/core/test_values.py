import enum
import gc
import os
import weakref
from pathlib import PurePosixPath

import pytest

from diagnostics import LazyString, format_argument


class Color(enum.IntEnum):
    RED = 1


class RaisingList(list):
    def __repr__(self):
        raise AssertionError

    __iter__ = __len__ = __repr__


@pytest.mark.parametrize(
    ("value", "summary"),
    [
        ([1, "a", None, (2.5,), {"k": True}], "[1, 'a', None, (2.5,), {'k': True}]"),
        (list(range(1000)), "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ... 990 more]"),
        ([[[[1]]]], "[[[[...]]]]"),
        ({"b", "a"}, "{'a', 'b'}"),
        (set("lkjihgfedcba"), "{'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i', 'j', ... 2 more}"),
        (set(range(101)), "{... 101 items}"),
        (10**5000, "<int of 16610 bits>"),
        (b"weights", "<7 bytes>"),
        (Color.RED, "Color.RED"),
        (PurePosixPath("a/b"), "'a/b'"),
        (RaisingList([1]), "[1]"),
        (os.environ, "<os._Environ>"),
        (LazyString(pytest.fail), "<diagnostics.LazyString>"),
        (len, "<function len>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_summary_of_each_builtin_type(value, summary):
    assert format_argument(value) == summary


def test_summary_is_bounded():
    cycle = []
    cycle.append(cycle)
    for value in "x" * 10**6, [["y" * 150] * 10] * 10, cycle:
        assert len(format_argument(value)) <= 200


def test_formatter_can_be_registered_in_every_form():
    class Node: ...

    class Call(Node): ...

    class Value: ...

    assert format_argument(Call()).endswith("Call>")  # Populates the dispatch cache.
    format_argument.register(Node)(lambda node: "node" * 100)

    @format_argument.register
    def _(value: Value):
        return "value"

    assert format_argument([Value()]) == "[value]"
    assert format_argument(Call()) == ("node" * 100)[:197] + "..."


def test_special_method_is_looked_up_on_the_type_and_may_defer():
    class Shape(tuple):
        def __diagnostic_repr__(self):
            return "×".join(map(str, self)) or NotImplemented

    class Proxy:
        def __getattr__(self, name):
            raise AssertionError(name)

    assert format_argument([Shape((1, 3)), Shape()]) == "[1×3, ()]"
    assert format_argument(Proxy()).endswith("Proxy>")


def test_class_is_not_kept_alive():
    cls = type("Temporary", (), {})
    format_argument(cls())
    reference = weakref.ref(cls)
    del cls
    gc.collect()
    assert reference() is None
