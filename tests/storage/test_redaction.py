"""IR snapshots, IR diffs and fixes hold no credential, in a log or in a journal."""

import logging

import pytest

from diagnostics import Fix, Location, record_pass, report
from diagnostics.cli.main import main
from tests.support.recorded import RULE, Run, create_context, get_markdown

SECRET = "made-up-0123456789"
OTHER_SECRET = "made-up-9876543210"
MASK = "*" * len(SECRET)


def record_ir_change(directory, before, after):
    """Record one pass at DEBUG. Return the run, and the text of the snapshot after the pass."""
    texts = iter([before, after])
    with create_context(logging.DEBUG, output=directory / "a.sarif"):
        with record_pass("rewrite", ir=lambda: next(texts)):
            pass
        assert_no_file_has_a_credential(directory)  # The journal exists only now.
    assert_no_file_has_a_credential(directory)
    run = Run(directory / "a.sarif")
    return run, (directory / run.passes[0]["irAfter"]).read_bytes().decode()


def assert_no_file_has_a_credential(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert files
    assert [path for path in files if b"made-up" in path.read_bytes()] == []


def test_snapshots_and_diff_are_masked_and_keep_their_columns(tmp_path):
    load = f'a = load("https://me:{SECRET}@example.invalid/w")\n'
    run, snapshot = record_ir_change(tmp_path, f"{load}b = add(a)\n", f"{load}b = mul(a)\n")
    assert snapshot == f"{load.replace(SECRET, MASK)}b = mul(a)\n"
    assert "+b = mul(a)" in get_markdown(run.only_result)


def test_change_of_a_credential_alone_is_a_change(tmp_path):
    run, _ = record_ir_change(tmp_path, f'api_key="{SECRET}"', f'api_key="{OTHER_SECRET}"')
    assert run.passes[0]["changed"] is True
    assert "+api_key=" in get_markdown(run.only_result)


def test_diff_hunk_inside_a_multiline_credential_is_masked(tmp_path):
    before = 'private_key = """\n' + f"{SECRET}\n" * 9 + '"""\nreturn a\n'
    after = before.replace(f'{SECRET}\n"""', f'{OTHER_SECRET}\n"""')
    _, snapshot = record_ir_change(tmp_path, before, after)
    assert snapshot == before.replace(SECRET, MASK)


def test_ir_without_credentials_is_saved_unchanged(tmp_path):
    ir = '%next_token = sigmoid(%key)\r\ntoken: "f32[1, 3]" = torch.argmax(logits)\n'
    assert record_ir_change(tmp_path, "", ir)[1] == ir


@pytest.mark.parametrize("edit_count", [1, 2])
def test_fix_that_inserts_a_credential_is_omitted(tmp_path, edit_count):
    source, logs = tmp_path / "main.toy", tmp_path / "logs"
    source.write_text("connect()\nclose()\n", encoding="utf-8")
    edits = [
        (Location(source, 1), f'connect(password="{SECRET}")'),
        (Location(source, 2), "close(wait=True)"),
    ]
    with create_context(output=logs / "a.sarif"):
        diagnostic = report(RULE, what="it", location=edits[0][0])
        diagnostic.with_fix(Fix.from_edits("Log in.", edits[:edit_count]))
        diagnostic.with_fix(Fix("Wait.", *edits[1]))
        [journal] = logs.glob("*.journal")
        assert main(["recover", str(journal), "-o", str(logs / "recovered.sarif")]) == 0
        assert_no_file_has_a_credential(logs)
    assert_no_file_has_a_credential(logs)
    assert SECRET not in diagnostic.render(verbose=True)
    for run in Run(logs / "a.sarif"), Run(logs / "recovered.sarif"):
        assert [fix["description"]["text"] for fix in run.results[0]["fixes"]] == ["Wait."]
        assert any("'Log in.'" in text and "credential" in text for text in run.notification_texts)
