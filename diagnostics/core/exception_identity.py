"""Identification of an exception without a reference that would keep its frames alive."""

__lazy_modules__ = ["opcode"]

import opcode
import weakref
from time import perf_counter_ns

from diagnostics.code_flags import CO_ASYNC_GENERATOR, CO_GENERATOR
from diagnostics.core.diagnostic import Diagnostic

_YIELD_OPCODES = ("YIELD_VALUE", "RESUME")


class ExceptionIdentity:
    """Identifies one exception, and lists the results that describe it.

    A built-in exception does not support weak references, and its id is reused after it is freed.
    It is identified by the innermost entries of its traceback, which do not change as it
    propagates.
    """

    __slots__ = ("_created_ns", "_reference", "_signature", "results")

    def __init__(self, exception: BaseException, results: list[Diagnostic]) -> None:
        self.results = results
        self._created_ns = perf_counter_ns()
        self._reference = weakref.ref(exception) if type(exception).__weakrefoffset__ else None
        self._signature = [] if self._reference else _get_traceback_signature(exception)

    def matches_exception(self, exception: BaseException, since_ns: int) -> bool:
        """Return whether this identifies `exception`. `since_ns` is the current pass's start."""
        if self._reference is not None:
            return self._reference() is exception
        signature = _get_traceback_signature(exception)
        # An equal signature may come from another loop iteration, unless it was recorded during
        # this pass.
        has_propagated = len(signature) > len(self._signature) or self._created_ns >= since_ns
        return has_propagated and signature[: len(self._signature)] == self._signature


def _get_traceback_signature(exception: BaseException) -> list[tuple[int, ...]]:
    """Return the type and the traceback entries of `exception` as ids, innermost first.

    The list stops at a generator that the exception was thrown into, because `contextlib` later
    removes that frame from the traceback.
    """
    entries, entry = [], exception.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    signature: list[tuple[int, ...]] = [(id(type(exception)),)]
    for entry in reversed(entries):
        code = entry.tb_frame.f_code
        is_generator = code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)
        if (
            is_generator
            and len(signature) > 1
            and opcode.opname[code.co_code[entry.tb_lasti]] in _YIELD_OPCODES
        ):
            break
        signature.append((id(entry.tb_frame), id(code), entry.tb_lasti))
    return signature
