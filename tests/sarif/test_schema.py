import pickle

import pytest

from diagnostics.sarif import InvalidSarifError
from diagnostics.sarif.errors import create_problem
from diagnostics.sarif.schema import require_valid, require_valid_results
from tests.support.sample_logs import create_location, create_log, create_result, create_run


def test_validation_error_has_the_path_and_value_and_is_picklable():
    with pytest.raises(InvalidSarifError) as caught:
        require_valid(
            create_log(create_run(create_result(), create_result(at=create_location(line=0))))
        )
    message = str(caught.value)
    assert message.startswith(
        "runs[0].results[1].locations[0].physicalLocation.region.startLine: 0 "
    )
    assert str(pickle.loads(pickle.dumps(caught.value))) == message


def test_result_batch_pointers_start_at_first_index():
    require_valid_results([create_result()], [0])
    with pytest.raises(InvalidSarifError) as caught:
        require_valid_results(
            [create_result(), {}, create_result(at=create_location("a b"))], range(1000, 1003)
        )
    assert [problem.pointer for problem in caught.value.problems] == [
        "/runs/0/results/1001",
        "/runs/0/results/1002/locations/0/physicalLocation/artifactLocation/uri",
    ]


def test_violation_message_truncates_a_large_value():
    with pytest.raises(InvalidSarifError) as caught:
        require_valid(create_log(create_run(create_result(message={"markdown": "x" * 10**6}))))
    assert len(str(caught.value)) < 300


def test_keys_are_escaped_in_the_pointer_and_literal_in_the_message():
    problem = create_problem(("fingerprints", "a/b~c"), "Bad.")
    assert problem.pointer == "/fingerprints/a~1b~0c"
    assert str(problem) == "fingerprints['a/b~c']: Bad."
