"""The documented limits at their real size, each in a process with limited memory and time."""

import re

from tests.support import needs
from tests.support.recorded import Run, get_markdown, run_script


def run_with_memory_limit(directory, gigabytes, code):
    limit_code = (
        f"    import resource; resource.setrlimit(resource.RLIMIT_AS, ({gigabytes} * 2**30,) * 2)"
    )
    process = run_script(directory, "    " + limit_code + code, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout


@needs.posix
def test_message_and_snapshot_over_16_mib_are_truncated_in_the_middle(tmp_path):
    code = """
        huge = "start" + "é" * 20 * 2**20 + "end"
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            report(RULE, what="x").info("%s", huge)
            try:
                with record_pass("p", ir=lambda: huge):
                    raise KeyError
            except KeyError:
                pass
    """
    run_with_memory_limit(tmp_path, 1, code)
    line = get_markdown(Run(tmp_path / "log.sarif").results[0]).split("```")[1].strip()
    [snapshot] = (tmp_path / "log.sarif.snapshots").iterdir()
    assert snapshot.read_text(encoding="utf-8") == line
    start, omitted_bytes, end = re.fullmatch(r"(starté+)\n\D*([\d,]+)\D*\n(é+end)", line).groups()
    assert len(line.encode()) <= 16 * 2**20
    assert len((start + end).encode()) + int(omitted_bytes.replace(",", "")) == 40 * 2**20 + 8


@needs.posix
def test_errors_and_warnings_are_stored_beyond_the_limit_and_others_are_counted(tmp_path):
    code = """
        with DiagnosticContext("tool", "1.0") as context:
            for _ in range(1_000_005):
                with record_pass("p"):
                    pass
            report(RULE, what="a warning")
            report(RULE, what="an error", level=Level.ERROR)
            report(RULE, what="a late error").level = Level.ERROR
            try:
                with record_pass("outer"), record_pass("inner"):
                    raise KeyError
            except KeyError:
                pass
        import json
        log = json.loads(context.to_json())
        print(len(context.diagnostics), len(log["runs"][0]["properties"]["diagnostics"]["passes"]))
        log["runs"][0]["properties"]["diagnostics"]["passes"].clear()
        open("log.sarif", "wb").write(json.dumps(log).encode())
    """
    assert run_with_memory_limit(tmp_path, 3, code) == "1000004 1000000\n"
    run = Run(tmp_path / "log.sarif")
    assert run.texts[:3] == ["Found a warning.", "Found an error.", "Found a late error."]
    assert (run.rule_ids[3:], "KeyError" in run.texts[3]) == (["DIAG002"], True)
    assert run.bag["dropped"] == {"passes": 7, "diagnostics": 6}
    assert run.notification_ids == ["DIAG904"] * 2
