"""The import time of the package, excluding interpreter start-up."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Row, compare_times


def time_import(modules: str) -> float:
    code = f"import time; t = time.process_time(); import {modules}; print(time.process_time() - t)"
    # -E ignores PYTHONDONTWRITEBYTECODE, so that bytecode is cached as in an installed package.
    return float(subprocess.check_output([sys.executable, "-E", "-c", code]))


def measure() -> Iterator[Row]:
    subject, baseline = partial(time_import, "diagnostics"), partial(time_import, "logging, attrs")
    subject()
    unit = "× `import logging, attrs`"
    yield compare_times("`import diagnostics`", subject, baseline, unit, max_target=1.5, rounds=31)
