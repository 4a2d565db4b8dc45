"""Writes a script that shows a mismatch by the check's own criterion, and runs it once.

The adapter supplies the code that runs each program. The assertion is written here, from the
`Violation` that the comparison found, so the script cannot disagree with the check.
"""

import os
import string
import subprocess
import sys
import textwrap
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diagnostics.checking.comparison.reference import flatten_arrays
from diagnostics.checking.comparison.values import ArraySnapshot, take_snapshot
from diagnostics.checking.comparison.verdicts import (
    Array,
    Aspect,
    Criterion,
    Mismatch,
    Position,
)
from diagnostics.checking.errors import CheckSkippedError
from diagnostics.checking.oracle import Oracle
from diagnostics.checking.programs import Sample, ScriptPart
from diagnostics.checking.results import Reproducer
from diagnostics.checking.stages import Candidate, Evidence, Stage
from diagnostics.core import reproducers
from diagnostics.core.recorder import Recorder

SCRIPT_NAME = "reproduce.py"
NO_SCRIPT_SUMMARY = "The reproducer has the stage's input, but no script that was seen to fail."

_CRITERION_NAME = "criterion.npz"
_TIMEOUT_SECONDS = 600
_FAILURE_TEXT = "The outputs differ"

_SCRIPT = string.Template('''\
"""Fails for as long as the fault is present."""

$imports

DIRECTORY = Path(__file__).parent
$definitions

$test
''')
_TO_ARRAY = """\
def to_array(value):
    if hasattr(value, "detach"):
        value = value.detach().cpu().resolve_conj()
        value = value.double() if value.is_floating_point() else value
    return np.asarray(value)"""
# `reference` holds the values of a run in higher precision, or else the expected ones. `region`
# selects the elements that were measured.
_LOAD_REGION = string.Template("""\
criterion = np.load(DIRECTORY / "$criterion")
reference = criterion["reference"]


def select(outputs):
    return to_array(outputs$path)[criterion["region"]].astype(reference.dtype)


actual = select(compute_actual())
print("expected:", $expected)
print("actual:  ", actual)
""")
_ASSERTIONS = {
    Criterion.COSINE: """\
cosine = actual @ reference / (np.linalg.norm(actual) * np.linalg.norm(reference))
assert cosine >= $tolerance, f"$failure: the cosine similarity is {cosine}\"""",
    None: """\
assert np.array_equal(actual, reference, equal_nan=True), "$failure\"""",
}
_ERROR_ASSERTION = """\
error = np.sqrt(np.mean(np.abs(actual - reference) ** 2))
assert error <= $tolerance, f"$failure: the root mean square error is {error}\""""
_TYPE_TEST = string.Template("""\
actual = compute_actual()$path
form = $form
assert form == $expected, f"$failure: got {form}\"""")
_ARRAY_FORM = 'str(actual.dtype).removeprefix("torch."), tuple(actual.shape)'


def write_reproducer[Inputs, Outputs](
    recorder: Recorder, stage: Stage[Inputs, Outputs], evidence: Evidence[Inputs, Outputs]
) -> Reproducer | None:
    """Write the first of the stage's candidates whose script fails.

    Return None if no file was written and there is no reason to report.
    """
    summary = NO_SCRIPT_SUMMARY

    def write(directory: Path) -> None:
        nonlocal summary
        for candidate in stage.minimize(evidence):
            try:
                if _write_candidate(directory, candidate, evidence.oracle):
                    summary = format_verified_summary(candidate.description)
                    return
            except CheckSkippedError as error:
                summary = f"No reproducer script was written: {error}."

    directory = reproducers.write_reproducer(recorder, stage.name, write)
    if directory is None:
        return None
    if any(not path.name.startswith(".") for path in directory.iterdir()):
        return Reproducer(directory, summary)
    reproducers.discard_reproducer(recorder, directory)
    return None if summary == NO_SCRIPT_SUMMARY else Reproducer(None, summary)


def format_verified_summary(description: str = "") -> str:
    return f"The reproducer's {SCRIPT_NAME} was run, and fails {description}".rstrip() + "."


def write_failing_script(directory: Path, part: ScriptPart, signature: str) -> bool:
    """Write a script that runs `part`, for a fault that raises.

    Return whether it failed with `signature` in its standard error. Otherwise it is removed.
    """
    write_script(directory, {"actual": part}, "compute_actual()")
    return _verify_script(directory, signature)


def write_script(
    directory: Path, parts: Mapping[str, ScriptPart], test: str, helpers: Sequence[str] = ()
) -> None:
    """Write a script with a function `compute_ROLE` for each of `parts`, followed by `test`."""
    imports = {"from pathlib import Path", "import numpy as np"}
    imports.update(line for part in parts.values() for line in part.imports)
    definitions = [definition for part in parts.values() for definition in part.definitions]
    definitions += [
        f"def compute_{role}():\n{textwrap.indent(part.body.strip(), '    ')}"
        for role, part in parts.items()
    ]
    text = _SCRIPT.substitute(
        imports="\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        definitions="".join(f"\n\n{text}\n" for text in dict.fromkeys([*definitions, *helpers])),
        test=test,
    )
    (directory / SCRIPT_NAME).write_text(text, encoding="utf-8")


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an `.npz` file. `numpy.savez` would take an array named `file` for its own argument."""
    import numpy

    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                numpy.lib.format.write_array(member, numpy.asarray(array))


def _write_candidate(
    directory: Path, candidate: Candidate[Any, Any], check_oracle: Oracle[Any, Any]
) -> bool:
    """Return whether `candidate` shows a mismatch, and its script was seen to fail for that."""
    source, transformed, inputs, _ = candidate
    try:
        oracle = Oracle(
            source,
            [Sample(inputs, check_oracle.samples[0].origin)],
            check_oracle.tolerance,
            min_cosine=check_oracle.min_cosine,
        )
        if not isinstance(mismatch := oracle.evaluate(transformed), Mismatch):
            return False
    except CheckSkippedError:
        return False
    expected_part = source.write_script(directory, inputs, "expected")
    actual_part = transformed.write_script(directory, inputs, "actual")
    if actual_part is None:
        return False
    if mismatch.aspect is Aspect.FAILURE:
        return write_failing_script(directory, actual_part, mismatch.actual.signature)
    parts = {"actual": actual_part}
    if expected_part is not None:
        parts = {"expected": expected_part, **parts}
    if mismatch.aspect is Aspect.VALUE:
        test = _write_value_test(directory, mismatch, oracle.get_expected(0), "expected" in parts)
    else:
        test = _format_structure_test(mismatch)
    write_script(directory, parts, test, [_TO_ARRAY] if "to_array" in test else [])
    return _verify_script(directory, f"AssertionError: {_FAILURE_TEXT}")


def _write_value_test(
    directory: Path, mismatch: Mismatch, expected: object, has_expected_part: bool
) -> str:
    """Save the reference values of the failing region, and return the code that tests them."""
    import numpy

    path = mismatch.path
    index: tuple[int, ...] = ()
    if path and isinstance(path[-1], Position):
        path, index = path[:-1], path[-1].indexes
    if (violation := mismatch.violation) is not None:
        reference, region, tolerance = violation.reference, violation.region, violation.tolerance
        assertion = _ASSERTIONS.get(violation.criterion, _ERROR_ASSERTION)
    else:
        arrays = flatten_arrays(take_snapshot(expected, copy=False))
        reference = arrays.get(path, numpy.asarray(mismatch.expected))
        region, tolerance = numpy.zeros(reference.shape, bool), 0.0
        region[index] = True
        assertion = _ASSERTIONS[None]
        if mismatch.tolerance is not None:
            assertion, tolerance = _ERROR_ASSERTION, mismatch.tolerance
        elif reference.dtype.kind == "f" and numpy.isfinite(reference[index]):
            assertion = 'assert np.isfinite(actual).all(), "$failure"'
        elif reference.dtype.kind not in "fc":
            assertion = assertion.replace(", equal_nan=True", "")
    selected = reference[region]
    if selected.dtype.kind in "fc":
        selected = selected.astype(numpy.promote_types(selected.dtype, "float64"))
    save_arrays(directory / _CRITERION_NAME, {"reference": selected, "region": region})
    selection = _LOAD_REGION.substitute(
        criterion=_CRITERION_NAME,
        path=_format_subscripts(path),
        expected="select(compute_expected())" if has_expected_part else "reference",
    )
    return selection + string.Template(assertion).substitute(
        tolerance=repr(tolerance), failure=_FAILURE_TEXT
    )


def _format_structure_test(mismatch: Mismatch) -> str:
    expected = mismatch.expected
    if mismatch.aspect is not Aspect.TYPE:
        form = "list(actual)"
    elif isinstance(expected, ArraySnapshot):
        form, expected = _ARRAY_FORM, (expected.dtype, expected.values.shape)
    elif isinstance(expected, list | tuple | dict):
        form, expected = "len(actual)", len(expected)
    else:  # A 0-dimensional array counts as a Python number.
        form = "type(to_array(actual).item()).__name__ if np.ndim(actual) == 0 else None"
        expected = type(expected).__name__
    return _TYPE_TEST.substitute(
        path=_format_subscripts(mismatch.path),
        form=form,
        expected=repr(expected),
        failure=_FAILURE_TEXT,
    )


def _format_subscripts(path: Sequence[object]) -> str:
    return "".join(f"[{component!r}]" for component in path)


def _verify_script(directory: Path, signature: str) -> bool:
    """Run the script. Remove it unless it fails with `signature` in its standard error."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("DIAGNOSTICS_")
    }
    try:
        completed = subprocess.run(
            [sys.executable, "-B", SCRIPT_NAME],
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        has_failed = False
    else:
        error_text = " ".join(completed.stderr.decode(errors="replace").split())
        has_failed = completed.returncode != 0 and " ".join(signature.split()) in error_text
    if not has_failed:
        (directory / SCRIPT_NAME).unlink()
        (directory / _CRITERION_NAME).unlink(missing_ok=True)
    return has_failed
