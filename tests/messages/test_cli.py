"""The full text of the messages of the commands. No other test matches their wording."""

import json
from pathlib import Path

import pytest

from diagnostics.cli import validate
from tests.support.bisection import VARYING_STEPS, run_bisect
from tests.support.catalogues import TOML
from tests.support.recorded import Run, get_markdown
from tests.support.sample_logs import (
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    create_timeline,
    run_cli,
    write_json,
)


@pytest.fixture(autouse=True)
def _create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(Path("a.sarif"), create_log(create_run(create_result(rule="X9"))))
    Path("out").mkdir()
    Path("notes.txt").write_text("groceries")
    Path("diary.journal").write_text("groceries")
    Path("b.sarif.0a1b2c3d.journal").write_text('{"kind":"journal"}\n{}')
    Path("rules.toml").write_text(TOML, encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["validate", "missing.sarif"], "missing.sarif: no such file or directory\n"),
        (
            ["validate", "b.sarif.0a1b2c3d.journal"],
            "b.sarif.0a1b2c3d.journal: expected a log, got a journal (use `diagnostics recover`)\n",
        ),
        (
            ["show", "diary.journal"],
            "diary.journal: not a valid journal: line 1 is not a journal header\n",
        ),
        (["show", ""], "'': the path is empty (is a shell variable unset?)\n"),
        (["show", "a.sarif", "-o", ""], "-o: the path is empty (is a shell variable unset?)\n"),
        (["show", "a.sarif", "-o", "out"], "out: is a directory (pass a file path to -o)\n"),
        (
            ["show", "a.sarif", "-o", "notes.txt"],
            "notes.txt: cannot overwrite a file that is not a text report from `diagnostics show`"
            " (pass another path to -o, or delete the file)\n",
        ),
        (
            ["merge", "a.sarif", "-o", "a.sarif"],
            "a.sarif: cannot overwrite an input of this command (pass another path to -o)\n",
        ),
        (
            ["rules", "rules.toml", "slow-ops"],
            "rules.toml: no rule has the id or name 'slow-ops' (did you mean slow-op?)\n",
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_invalid_argument(capsys, arguments, expected):
    assert run_cli(capsys, *arguments)[2] == expected


def test_out_of_memory(capsys, monkeypatch):
    def raise_memory_error(args):
        raise MemoryError

    monkeypatch.setattr(validate, "run", raise_memory_error)
    assert (
        run_cli(capsys, "validate", "a.sarif")[2]
        == "diagnostics: out of memory (try fewer or smaller input files)\n"
    )


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("utf-8", "a.sarif: valid\n"),
        ("utf-16", "a.sarif: invalid encoding: expected UTF-8, got UTF-16\n"),
        (
            "utf-8-sig",
            "a.sarif: warning: the file starts with a byte order mark, which some readers reject"
            " (remove it)\n"
            "a.sarif: valid\n",
        ),
    ],
)
def test_validate_verdict(capsys, encoding, expected):
    Path("a.sarif").write_text(json.dumps(create_log(create_run())), encoding=encoding)
    assert run_cli(capsys, "validate", "a.sarif")[1] == expected


def test_validate_count_of_omitted_problems(capsys):
    write_json(
        Path("a.sarif"), create_log(create_run(*[create_result(at=create_location(line=0))] * 25))
    )
    assert run_cli(capsys, "validate", "a.sarif")[1].splitlines()[-1] == (
        "a.sarif: runs[*].results[*].locations[*].physicalLocation.region.startLine: and 5 more"
    )


@pytest.mark.parametrize(
    ("invalid_fields", "expected"),
    [
        (
            {"passes": [create_pass("a", parent=3)]},
            "a.sarif: warning: the timeline is malformed, so its passes and counters are ignored:"
            " runs[0].properties.diagnostics.passes[0].parent: "
            "expected an integer index below 0, got 3\n",
        ),
        (
            {"format": 2},
            "a.sarif: warning: the timeline is malformed, so its passes and counters are ignored:"
            " runs[0].properties.diagnostics.format: unsupported format: expected 1, got 2"
            " (upgrade diagnostics)\n",
        ),
    ],
    ids=["parent", "format"],
)
def test_malformed_timeline(capsys, invalid_fields, expected):
    properties = create_timeline()
    properties["diagnostics"] |= invalid_fields
    write_json(Path("a.sarif"), create_log(create_run(properties=properties)))
    assert run_cli(capsys, "show", "a.sarif")[2] == expected


def test_diff_text(capsys):
    old = create_run(
        create_result("Gone."),
        properties=create_timeline(create_pass("lower", 20), counters={"nodes": 5}),
    )
    new = create_run(
        create_result("New.\nMore.", level="error", occurrenceCount=3),
        properties=create_timeline(create_pass("lower", 50), counters={"nodes": 4}),
    )
    paths = (
        write_json(Path("old.sarif"), create_log(old)),
        write_json(Path("new.sarif"), create_log(new)),
    )
    assert run_cli(capsys, "diff", *paths)[1] == (
        "New:\n"
        "  + error[R1] a.py:1: New. (3 times)\n"
        "\n"
        "Fixed:\n"
        "  - warning[R1] a.py:1: Gone.\n"
        "\n"
        "Passes:\n"
        "  slowed      lower (20.0 ms -> 50.0 ms)\n"
        "\n"
        "Counters:\n"
        "  nodes: 5 -> 4 (-1)\n"
        "\n"
        "3 new diagnostics, 1 fixed\n"
    )


def test_diff_count_of_omitted_results(capsys):
    write_json(
        Path("b.sarif"),
        create_log(
            create_run(*(create_result(at=create_location(line=index + 1)) for index in range(15)))
        ),
    )
    assert (
        run_cli(capsys, "diff", "a.sarif", "b.sarif")[1].splitlines()[11]
        == "  + warning[R1] and 5 more (--format json lists them)"
    )


def test_diff_root_without_results(capsys):
    write_json(
        Path("b.sarif"),
        create_log(create_run(create_result(at=create_location("file:///new/a.c")))),
    )
    stderr = run_cli(capsys, "diff", "a.sarif", "b.sarif", "--new-root", "/ne")[2]
    assert stderr == "--new-root: warning: no diagnostic has a path under '/ne'\n"


MISSING_SNAPSHOT = "old.sarif.snapshots/1111111111111111.ir"


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (
            create_log(
                create_run(
                    properties=create_timeline(create_pass("lower", irAfter=MISSING_SNAPSHOT))
                )
            ),
            [],
            "a.sarif: warning: 1 IR snapshot not found, so not copied\n",
        ),
        (
            create_log(create_run(create_result(mine=1))),
            [],
            "a.sarif: warning: merged an invalid log",
        ),
        (
            create_log(),
            ["--github"],
            "out/all.sarif: not written, because GitHub would reject it: runs: GitHub requires at"
            " least one run (`diagnostics validate` shows which input is invalid)\n",
        ),
    ],
    ids=["missing-snapshot", "invalid-input", "no-runs"],
)
def test_merge_problem(capsys, data, options, expected):
    write_json(Path("a.sarif"), data)
    stderr = run_cli(capsys, "merge", "a.sarif", "-o", "out/all.sarif", *options)[2]
    assert stderr.partition(": runs[0]")[0] == expected


def test_rule_without_a_description(capsys):
    assert (
        run_cli(capsys, "rules", "a.sarif", "X9")[1]
        == "# X9\n\nThe log does not describe this rule.\n\n| Level | warning |\n|---|---|\n"
    )


def test_rule_with_a_reserved_field(capsys):
    write_json(Path("r.json"), [{"id": "E1", "name": "deep", "message": "At {level}."}])
    assert run_cli(capsys, "rules", "r.json")[2] == (
        "r.json: warning: rule 'E1': the template field {level} conflicts with the level="
        " parameter of report() (rename the field)\n"
    )


def test_bisect_result():
    process = run_bisect("assert 2 not in ran", steps="range(1, 3)")
    assert process.stdout == "Step 2, 'rule-2', is the first that makes the program fail.\n"
    assert get_markdown(Run("diagnostics.sarif").only_result).partition("\n\n")[2] == (
        "With DIAGNOSTICS_LIMIT=1 it succeeded.\n"
        "\n"
        "With DIAGNOSTICS_LIMIT=2 it exited with status 1."
    )


def test_bisect_timeout():
    process = run_bisect("ran and __import__('time').sleep(600)", "--timeout", "4", steps="[1]")
    assert process.stderr.splitlines()[0] == "With all steps: bad (timed out)"


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [
        (
            "pass",
            "Nothing to bisect: the program succeeded with all steps (20 in total).\n",
        ),
        ("1 / 0", "Nothing to bisect: the program also fails with all steps disabled.\n"),
    ],
)
def test_bisect_without_a_failing_step(last_line, expected):
    assert run_bisect(last_line).stdout == expected


@pytest.mark.parametrize(
    ("last_line", "steps", "expected"),
    [
        (
            "sys.exit(os.path.getsize('trials') == 1)",
            "[1]",
            "diagnostics bisect: the program's result differs between runs with the same steps"
            " enabled (seed its random number generators and disable its caches)",
        ),
        (
            "len(ran) == 1 and sys.exit(125); assert 2 not in ran",
            "[1, 2]",
            "diagnostics bisect: the first bad step is between 1 and 2, but the runs that would"
            " narrow this range were skipped (rule-1, rule-2)",
        ),
        (
            "assert not ran",
            VARYING_STEPS,
            "diagnostics bisect: step 1 was 'rule-1' in one run and 'rule-3' in another (make"
            " the step order deterministic, as with PYTHONHASHSEED=0)",
        ),
    ],
    ids=["nondeterministic", "skipped-neighbor", "varying-order"],
)
def test_bisect_inconclusive(last_line, steps, expected):
    assert run_bisect(last_line, steps=steps).stderr.splitlines()[-1] == expected
