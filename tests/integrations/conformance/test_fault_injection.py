"""A small seeded part of the fault-injection benchmark."""

import pytest

from tests.support import needs

torch = needs.require_module("torch")
needs.require_module("onnxruntime")
needs.require_module("onnxscript")

from benchmarks.fault_injection.faults import Fault  # noqa: E402
from benchmarks.fault_injection.models import ARCHITECTURES  # noqa: E402
from benchmarks.fault_injection.trials import CHECKS, Trial  # noqa: E402

FAULTS = Fault("scale", 8), Fault("channel", 32), Fault("element", 128), Fault("swap")


@pytest.mark.parametrize(
    ("check_name", "dtype"),
    [
        ("torch.compile, forward", torch.bfloat16),
        ("torch.compile, backward", torch.float16),
        ("ONNX pass", torch.float16),
        ("onnxruntime session", torch.float16),
    ],
)
def test_more_faults_are_detected_than_by_dynamo_with_no_false_positive(check_name, dtype):
    check, architecture = CHECKS[check_name], ARCHITECTURES["MLP, 6 layers"]
    correct = check(Trial(architecture, dtype))
    assert (correct.is_detected, correct.is_fully_checked) == (False, True)
    outcomes = [check(Trial(architecture, dtype, fault)) for fault in (Fault("scale", 4), *FAULTS)]
    detected = {index for index, outcome in enumerate(outcomes) if outcome.is_detected}
    by_same = {index for index, outcome in enumerate(outcomes) if outcome.is_detected_by_same}
    assert by_same < detected


@pytest.mark.parametrize(
    "architecture_name",
    [
        pytest.param("transformer, 2 layers", id="the model has a sequence"),
        pytest.param("CNN, 4 layers", id="onnx.reference can run the model"),
    ],
)
def test_float16_pass_is_reported_for_an_error_below_the_fixed_tolerance(architecture_name):
    trial = Trial(ARCHITECTURES[architecture_name], torch.float16, Fault("scale", 2))
    assert CHECKS["ONNX pass"](trial).is_detected
