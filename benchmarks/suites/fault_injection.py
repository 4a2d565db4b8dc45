"""How many injected faults the checks detect, beside Dynamo's `same` with a float64 reference."""

import os
import statistics
from collections.abc import Iterator
from unittest import mock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch

from benchmarks.fault_injection.faults import FAULTS, Fault
from benchmarks.fault_injection.models import ARCHITECTURES
from benchmarks.fault_injection.trials import CHECKS, Outcome, Trial
from benchmarks.harness import Row
from diagnostics.checking import NoReferenceError
from diagnostics.integrations.torch.eager.program import EagerProgram

_SEED_COUNT = 3


def measure() -> Iterator[Row]:
    correct: list[Outcome] = []
    size_ratios: list[float] = []
    missed_count = 0
    for name, check in CHECKS.items():
        # onnxruntime's CPU provider has almost no bfloat16 kernels.
        dtypes = [torch.float32, torch.float16, *[torch.bfloat16] * name.startswith("torch")]
        for dtype in dtypes:
            outcomes: list[Outcome] = []
            for architecture in ARCHITECTURES.values():
                correct += [
                    check(Trial(architecture, dtype, None, seed)) for seed in range(_SEED_COUNT)
                ]
                by_fault = {fault: check(Trial(architecture, dtype, fault)) for fault in FAULTS}
                outcomes += by_fault.values()
                size_ratios += _compare_smallest_sizes(by_fault)
            detected_count = sum(outcome.is_detected for outcome in outcomes)
            same_count = sum(outcome.is_detected_by_same for outcome in outcomes)
            only_same_count = sum(
                is_detected_by_same and not is_detected
                for is_detected, is_detected_by_same, _ in outcomes
            )
            missed_count += only_same_count
            yield Row(
                f"{name}, {str(dtype).removeprefix('torch.')}",
                f"of {len(outcomes)} faults",
                [detected_count],
                min_target=same_count,
                note=f"`same` detects {same_count}, of which we miss {only_same_count}",
            )
    yield Row("Faults that only `same` detects", "faults", [missed_count], max_target=0)
    yield Row(
        "False positives",
        f"of {len(correct)} correct runs",
        [sum(outcome.is_detected for outcome in correct)],
        max_target=0,
        note=f"`same` has {sum(outcome.is_detected_by_same for outcome in correct)}; "
        f"{sum(not outcome.is_fully_checked for outcome in correct)} runs were only partly checked",
    )
    yield Row(
        "Smallest scale error that we detect",
        "× the smallest that `same` detects",
        [statistics.geometric_mean(size_ratios)],
        max_target=0.5,
        note=f"geometric mean of {len(size_ratios)} configurations",
    )
    yield from _measure_without_reference()


def _measure_without_reference() -> Iterator[Row]:
    """Measure the wider limits that apply if the run in float64 fails."""
    check = CHECKS["torch.compile, forward"]
    error = NoReferenceError("the benchmark disables it", has_narrow_floats=True)
    with mock.patch.object(EagerProgram, "run_precise", side_effect=error):
        correct, faulty = (
            [
                check(Trial(architecture, torch.bfloat16, fault))
                for architecture in ARCHITECTURES.values()
                for fault in faults
            ]
            for faults in ([None], FAULTS)
        )
    warning_count = sum(not (outcome.is_detected or outcome.is_fully_checked) for outcome in faulty)
    yield Row(
        "torch.compile, forward, bfloat16, without a reference",
        f"of {len(faulty)} faults",
        [sum(outcome.is_detected for outcome in faulty)],
        note=f"{warning_count} more are `not-checked`; "
        f"{sum(outcome.is_detected for outcome in correct)} false positives in {len(correct)} runs",
    )


def _compare_smallest_sizes(by_fault: dict[Fault, Outcome]) -> list[float]:
    """Return our smallest detected scale error over that of `same`, if both detect one."""
    scales = {fault.multiple: by_fault[fault] for fault in by_fault if fault.kind == "scale"}
    detected_sizes = [size for size, outcome in scales.items() if outcome.is_detected]
    same_sizes = [size for size, outcome in scales.items() if outcome.is_detected_by_same]
    return [min(detected_sizes) / min(same_sizes)] if detected_sizes and same_sizes else []
