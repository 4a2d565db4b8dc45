import gzip
import json
import pickle
import subprocess
import sys

import pytest

from diagnostics import DiagnosticContext, DiagnosticOptions, Rule, counters, sarif
from diagnostics.sarif.om import from_model
from tests.support.sample_logs import (
    create_indexed_log,
    create_location,
    create_log,
    create_result,
    create_run,
    write_json,
)


def test_load_then_dump_preserves_the_log(tmp_path):
    data = create_indexed_log() | {"properties": {"huge": 2**70}}
    sarif.dump(sarif.load(write_json(tmp_path / "a.sarif", data)), tmp_path / "b.sarif.gz")
    assert json.loads(gzip.decompress((tmp_path / "b.sarif.gz").read_bytes())) == data


@pytest.mark.parametrize(
    "invalid_result",
    [
        create_result(at=create_location(line=0)),
        create_result(rank=float("nan")),
        create_result(properties={1: 2}),
    ],
)
def test_invalid_log_is_not_written(tmp_path, invalid_result):
    (tmp_path / "a.sarif").write_text("earlier")
    with pytest.raises(sarif.InvalidSarifError, match=r"runs\[0\]\.results\[0\]"):
        sarif.dump(create_log(create_run(invalid_result)), tmp_path / "a.sarif")
    assert (tmp_path / "a.sarif").read_text() == "earlier"


def test_path_model_and_dictionary_validate_identically(tmp_path):
    data = create_log(create_run(create_result(ruleIndex=4)))
    path = write_json(tmp_path / "a.sarif", data)
    assert sarif.validate(path) == sarif.validate(sarif.load(path)) == sarif.validate(data) != []


def test_circular_log_is_reported_as_a_problem():
    data = create_log(create_run())
    data["properties"] = data
    assert [problem.pointer for problem in sarif.validate(data)] == [""]


def test_functions_do_not_mutate_their_arguments(tmp_path):
    data = create_indexed_log() | {"$schema": None}
    model = sarif.load(write_json(tmp_path / "a.sarif", create_indexed_log()))
    sarif.validate(data)
    sarif.diff(data, model)
    merged = sarif.merge(iter([data, model, tmp_path / "a.sarif"]))
    assert len(merged.runs) == 3
    assert sarif.validate(merged) == []
    assert (data, from_model(model)) == (
        create_indexed_log() | {"$schema": None},
        create_indexed_log(),
    )


def test_merge_rejects_a_single_log_argument():
    for single_log in ("a.sarif", create_log(), DiagnosticContext("tool", "1").sarif_log()):
        with pytest.raises(TypeError, match=r"merge\(\["):
            sarif.merge(single_log)


def test_non_log_argument_is_rejected():
    with pytest.raises(TypeError, match=r"sarif_log\(\).*Run"):
        sarif.merge([DiagnosticContext("tool", "1").sarif()])
    with pytest.raises(sarif.UnreadableError, match='"runs"'):
        sarif.diff(create_log(), create_run(create_result()))
    with pytest.raises(sarif.UnreadableError, match=r"1\.0\.0.*2\.1\.0"):
        sarif.merge([create_log() | {"version": "1.0.0"}])


def test_merge_preserves_context_logs_and_unpickled_logs(tmp_path):
    program = ["a"]
    with DiagnosticContext("tool", "1", DiagnosticOptions(verbosity_level=10)) as context:
        with context.record_pass("lower", ir=lambda: "\n".join(program)):
            program.append("b")
            counters.add_stat_value("nodes", 2)
        context.report(Rule("R1", "bad", "{op}."), op="f{x}").properties["security-severity"] = 1
    logs = [context.sarif_log(), sarif.load(write_json(tmp_path / "a.sarif", create_indexed_log()))]
    # The link's run index changes in the merged log.
    second_log = json.loads(
        json.dumps(create_indexed_log()).replace("sarif:/runs/0", "sarif:/runs/1")
    )
    expected = json.loads(context.to_json())["runs"] + second_log["runs"]
    for inputs in (logs, pickle.loads(pickle.dumps(logs))):
        merged = sarif.merge(inputs)
        assert from_model(merged)["runs"] == expected
        assert from_model(pickle.loads(pickle.dumps(merged)))["runs"] == expected


def test_package_exposes_only_its_public_names():
    assert [name for name in dir(sarif) if not name.startswith("_")] == sarif.__all__
    assert [name for name in dir(sarif.Problem) if name[0] != "_"] == ["message", "pointer"]


def test_saving_a_valid_log_imports_no_slow_module(tmp_path):
    code = (
        "import sys; from diagnostics import sarif;"
        "assert 'diagnostics.sarif.api' not in sys.modules;"
        "sarif.dump({'version': '2.1.0', 'runs': []}, 'a.sarif');"
        "print(*{'sarif_om', 'jsonschema', 'rich', 'diagnostics.cli'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b""


@pytest.mark.parametrize("function", [sarif.load, sarif.validate])
def test_size_error_names_the_parameter_and_not_the_flag(tmp_path, function):
    (tmp_path / "log.sarif").write_text(" " * 11)
    with pytest.raises(sarif.UnreadableError, match=r"limit of 10 bytes \(increase max_size\)$"):
        function(tmp_path / "log.sarif", max_size=10)
