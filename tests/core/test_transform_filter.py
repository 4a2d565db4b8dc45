import pytest

from diagnostics import record_pass, should_run
from tests.support.recorded import Run, assert_mentions, create_context, run_script

TRANSFORMS = "fold", "fuse-gelu", "add_0", "add_01"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [True] * 4),
        ({"SKIP": "fuse-*, add_0"}, [True, False, False, True]),
        ({"SKIP": "", "LIMIT": ""}, [True] * 4),
        ({"LIMIT": "00"}, [False] * 4),
        ({"LIMIT": " 2 "}, [True, True, False, False]),
        ({"SKIP": "fold", "LIMIT": "02"}, [False, True, True, False]),
    ],
)
def test_environment_variables_apply_without_a_context(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"DIAGNOSTICS_{name}", value)
    assert list(map(should_run, TRANSFORMS)) == expected


def test_skip_is_in_the_timeline_and_is_not_a_result(monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_SKIP", "fold")
    with create_context() as context, record_pass("all"):
        assert not should_run("fold")
        assert should_run("fuse")
    run = Run(context)
    assert [
        (entry["name"], entry["status"], entry.get("skipped"), entry.get("parent"))
        for entry in run.passes
    ] == [
        ("all", "ok", None, None),
        ("fold", "ok", True, 0),
    ]
    assert run.results == []


def test_non_numeric_limit_is_ignored_with_a_notification(monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_LIMIT", "ten")
    with create_context() as context:
        assert should_run("fold")
    assert_mentions(Run(context).notification_texts[0], "DIAGNOSTICS_LIMIT", "'ten'")


def test_transforms_inside_a_check_do_not_count_toward_the_limit(monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_LIMIT", "001")
    with create_context(), record_pass("p", outputs=lambda: should_run("in the check")):
        assert [should_run("a"), should_run("b")] == [True, False]


def test_reached_limit_applies_inside_a_check(monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_LIMIT", "000")
    results = []
    with create_context(), record_pass("p", outputs=lambda: results.append(should_run("fuse"))):
        pass
    assert results == [False, False]


def test_skip_is_recovered_after_a_crash(tmp_path):
    code = """
        import subprocess
        if not sys.argv[1:]:
            subprocess.run([sys.executable, "script.py", "die"])
            sys.argv[1:] = "recover", "o.sarif", "-o", "r.sarif"
            import runpy; runpy.run_module("diagnostics", run_name="__main__")
        with DiagnosticContext("t", "1", output="o.sarif"):
            should_run("fold")
            os._exit(1)
    """
    run_script(tmp_path, code, DIAGNOSTICS_SKIP="fold")
    assert Run(tmp_path / "r.sarif").passes[0]["skipped"] is True
