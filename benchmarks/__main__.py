"""`python -m benchmarks [SUITE...]`: run each module of `suites/`, and print Markdown tables."""

import argparse
import compileall
import importlib
import os
import pkgutil
import platform
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import suites
from benchmarks.harness import Row


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_row(row: Row) -> str:
    spread = ""
    if len(row.samples) > 1:
        low, _, high = statistics.quantiles(row.samples, n=4, method="inclusive")
        spread = f"{format_number(low)}–{format_number(high)}"
    bounds = (("≤", row.max_target), ("≥", row.min_target))
    target = " ".join(
        f"{sign} {format_number(bound)}" for sign, bound in bounds if bound is not None
    )
    verdict = " **missed**" if row.misses_target else ""
    cells = [
        row.label,
        f"{format_number(row.median)} {row.unit}",
        spread,
        target + verdict,
        row.note,
    ]
    return f"| {' | '.join(cells)} |"


def print_suite(name: str) -> None:
    print(f"\n### {name}\n\n| Work | Median | Quartiles | Target | Note |\n|---|---|---|---|---|")
    for row in importlib.import_module(f"{suites.__name__}.{name}").measure():
        print(format_row(row), flush=True)


def main() -> int:
    suite_names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suite", nargs="*", help=f"any of {', '.join(suite_names)}; all by default")
    selected_names = parser.parse_args().suite or suite_names
    if unknown := set(selected_names) - set(suite_names):
        parser.error(
            f"no suite {', '.join(sorted(unknown))} (choose from {', '.join(suite_names)})"
        )
    # As in an installed package. It is not imported, since a suite may have to hide its C module.
    compileall.compile_dir(Path(__file__).parents[1] / "diagnostics", quiet=1)
    if len(selected_names) == 1:
        print_suite(selected_names[0])
        return 0
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    sys.stdout.flush()
    # A process for each, so that no suite pays for the imports and the heap of another.
    return max(
        subprocess.call([sys.executable, "-m", "benchmarks", name]) for name in selected_names
    )


if __name__ == "__main__":
    sys.exit(main())
