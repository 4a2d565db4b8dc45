"""Recovery of a valid log from the journal of a process that crashed or was killed."""

import gzip
import json
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.suites.kills import kill_and_recover
from diagnostics import Location, Rule, sarif
from diagnostics.cli.main import main
from diagnostics.core.locations import freeze_location
from diagnostics.storage.journal.attachments import decode_frozen_location
from diagnostics.storage.journal.files import has_running_writer
from diagnostics.storage.journal.reader import JournalFile
from tests.support import needs
from tests.support.recorded import (
    Run,
    create_context,
    get_markdown,
    get_pass_path,
    get_region,
    get_validator,
    run_script,
)

PROGRAM = """
    from diagnostics.counters import add_stat_value
    context = DiagnosticContext("tool", "1.0", output="log.sarif")
    context.report(RULE, what="before entering")
    with context, record_pass("export") as export:
        with record_pass("fold"):
            add_stat_value("folded", 3)
        diagnostic = report(RULE, what="__it__")
        with diagnostic.log_section(logging.INFO, "Title"):
            diagnostic.info("**bold**", markdown=True)
            diagnostic.info("%d", "not a number")
        diagnostic.level = Level.ERROR
        with record_pass("lower") as lower:
            lower.info("last words")
            {termination}
"""
TERMINATIONS = {
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
    "SIGTERM": "os.kill(os.getpid(), signal.SIGTERM)",
    "segfault": "import ctypes; ctypes.string_at(0)",
    "_exit": "os._exit(0)",
}


def create_crashed_journal(directory, termination="os._exit(0)"):
    """Run `PROGRAM` in `directory` up to the statement `termination`, and return its journal."""
    existing_journals = set(directory.glob("*.journal"))
    run_script(directory, PROGRAM.format(termination=termination))
    [journal] = set(directory.glob("*.journal")) - existing_journals
    return journal


def recover_log(path, directory):
    assert main(["recover", str(path), "-o", str(directory / "recovered.sarif")]) == 0
    assert sarif.validate(directory / "recovered.sarif") == []
    return Run(directory / "recovered.sarif")


@pytest.fixture(scope="module")
def journal_bytes(tmp_path_factory):
    return create_crashed_journal(tmp_path_factory.mktemp("dead")).read_bytes()


@pytest.mark.parametrize("termination", TERMINATIONS)
def test_recovered_log_locates_the_crash(tmp_path, termination):
    if os.name == "nt" and termination in ("SIGKILL", "segfault"):
        pytest.skip("needs POSIX")
    run = recover_log(create_crashed_journal(tmp_path, TERMINATIONS[termination]), tmp_path)
    assert run.statuses == {"export": "interrupted", "fold": "ok", "lower": "interrupted"}
    crash = run.results[-1]
    assert (crash["ruleId"], crash["level"]) == ("DIAG005", "error")
    assert (get_pass_path(crash), get_region(crash)["snippet"]["text"]) == (
        "export/lower",
        'record_pass("lower")',
    )
    assert "last words" in get_markdown(run.results[-2])
    assert run.invocation["executionSuccessful"] is False


def test_recovered_results_equal_saved_results(tmp_path):
    recovered = recover_log(create_crashed_journal(tmp_path), tmp_path)
    run_script(tmp_path, PROGRAM.format(termination="pass"))
    saved = Run(tmp_path / "log.sarif")
    assert recovered.results[:2] == saved.results[:2]
    assert recovered.notification_texts == saved.notification_texts != []
    assert recovered.bag["counters"] == recovered.passes[1]["counters"] == {"folded": 3}


def test_each_line_matches_the_journal_schema(journal_bytes):
    for line in journal_bytes.splitlines():
        get_validator("journal.schema.json").validate(json.loads(line))
    assert json.loads(journal_bytes.splitlines()[0])["format"] == 1


def test_new_run_preserves_the_journal_of_a_crashed_run(tmp_path):
    first_journal = create_crashed_journal(tmp_path)
    content = first_journal.read_bytes()
    create_crashed_journal(tmp_path)
    run_script(tmp_path, PROGRAM.format(termination="pass"))
    assert (first_journal.read_bytes(), len(list(tmp_path.glob("*.journal")))) == (content, 2)
    for path in tmp_path, tmp_path / "log.sarif":
        assert len(recover_log(path, tmp_path).log["runs"]) == 2


def test_crash_in_a_reopened_context_preserves_earlier_records(tmp_path):
    code = """
        context = DiagnosticContext("tool", "1.0", output="log.sarif")
        with context, record_pass("first") as pass_:
            pass_.info("kept")
        with context:
            os._exit(1)
    """
    run_script(tmp_path, code)
    run = recover_log(tmp_path, tmp_path)
    assert (run.rule_ids, list(map(get_pass_path, run.results))) == (
        ["DIAG001", "DIAG005"],
        ["first", None],
    )


def test_run_whose_save_failed_is_recovered_with_its_final_status(tmp_path):
    (tmp_path / "log.sarif").mkdir()
    assert run_script(tmp_path, PROGRAM.format(termination="pass")).returncode == 1
    run = recover_log(tmp_path, tmp_path)
    assert (set(run.statuses.values()), run.invocation["executionSuccessful"]) == ({"ok"}, True)


def test_truncated_last_line_is_skipped_and_reported(tmp_path, journal_bytes, capsys):
    (tmp_path / "a.journal").write_bytes(journal_bytes[:-9])
    run = recover_log(tmp_path, tmp_path)
    assert "truncated" in run.notification_texts[-1]
    assert "truncated" in capsys.readouterr().err
    assert run.statuses["lower"] == "interrupted"


@pytest.mark.parametrize(
    "reencode",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_compressed_or_reencoded_journal_is_readable(tmp_path, journal_bytes, reencode):
    (tmp_path / "a.journal").write_bytes(journal_bytes)
    expected = recover_log(tmp_path, tmp_path).log
    (tmp_path / "a.journal").write_bytes(reencode(journal_bytes))
    assert recover_log(tmp_path, tmp_path).log == expected


@pytest.mark.parametrize(
    "content", [b"", b'{"kind":"jour', b'{"version": "2.1.0"}', b'{"kind":"journal","format":2}']
)
def test_invalid_journal_gives_a_one_line_error_and_no_output(tmp_path, capsys, content):
    (tmp_path / "a.journal").write_bytes(content)
    assert main(["recover", str(tmp_path / "a.journal"), "-o", str(tmp_path / "out")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "a.journal: " in line
    assert not (tmp_path / "out").exists()


@given(st.data())
def test_corruption_of_any_line_still_gives_a_valid_log(tmp_path, journal_bytes, data):
    header, *lines = [json.loads(line) for line in journal_bytes.splitlines()]
    arbitrary_values = st.none() | st.integers() | st.floats() | st.text() | st.lists(st.integers())
    for _ in range(3):
        line = data.draw(st.sampled_from(lines))
        line[data.draw(st.sampled_from(sorted(line)))] = data.draw(arbitrary_values)
    lines = data.draw(st.permutations(lines))
    (tmp_path / "a.journal").write_text("\n".join(map(json.dumps, [header, *lines])))
    assert recover_log(tmp_path, tmp_path).invocation["executionSuccessful"] is False


@pytest.mark.parametrize("seed", range(4))
@needs.posix
def test_kill_at_a_random_time_loses_no_acknowledged_record(tmp_path, seed):
    outcome = kill_and_recover(tmp_path, random.Random(seed))
    assert outcome.acknowledged > 0
    assert (outcome.lost, outcome.is_valid) == (0, True)


def test_no_signal_handler_is_installed(tmp_path):
    code = """
        handlers = lambda: [signal.getsignal(number) for number in signal.Signals]
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            print({str(handler) for handler in handlers() if callable(handler)})
    """
    assert run_script(tmp_path, code).stdout.count("<") <= 1  # Python's own, for Ctrl-C.


def test_journal_has_a_writer_only_while_its_process_runs(tmp_path):
    with create_context(output=tmp_path / "log.sarif"):
        [journal] = tmp_path.glob("*.journal")
        assert has_running_writer(str(journal))
    assert not has_running_writer(str(create_crashed_journal(tmp_path, "os._exit(3)")))


def test_two_rules_that_share_an_id_keep_their_names_and_help(tmp_path):
    rules = [Rule("E001", name, "Found.", f"About {name}.") for name in ("sql", "jit", "sql")]
    with create_context(output=tmp_path / "log.sarif") as context:
        for line, rule in enumerate(rules, 1):
            context.report(rule, location=Location("query.sql", line))
        main(["recover", str(tmp_path), "-o", str(tmp_path / "recovered.sarif")])
    for run in Run(tmp_path / "log.sarif"), Run(tmp_path / "recovered.sarif"):
        descriptors = [
            run.run["tool"]["driver"]["rules"][result["ruleIndex"]] for result in run.results[:3]
        ]
        assert [(descriptor["name"], descriptor["help"]["text"]) for descriptor in descriptors] == [
            (rule.name, rule.short_description) for rule in rules
        ]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"line": 3},
        {"line": 3, "start_column": 2},
        {"line": 3, "end_line": 4, "end_column": 5, "function": 'say "é"'},
        {"line": 3, "message": "here", "snippet": "x = 1", "logical_name": "node"},
    ],
)
@pytest.mark.parametrize("uri", ["a\\b\n.toy", "https://user:hunter2hunter2@host/a.toy"])
def test_location_is_journaled_with_every_field_and_no_credential(tmp_path, uri, fields):
    location = Location(uri, **fields)
    with create_context(output=tmp_path / "log.sarif") as context:
        context.report(Rule("T001", "test", "Test."), location=location)
        [journal] = tmp_path.glob("*.journal")
        entry = list(JournalFile(str(journal)).read_entries())[-1]
    assert decode_frozen_location(entry["place"]) == freeze_location(location).redact_credentials()
