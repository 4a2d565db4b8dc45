"""The `lines` suite without the C extension."""

import importlib
import sys
from collections.abc import Iterator

from benchmarks.harness import Row


def measure() -> Iterator[Row]:
    sys.modules["diagnostics.core._quiet"] = None  # Makes the import raise ImportError.
    return importlib.import_module("benchmarks.suites.lines").measure()
