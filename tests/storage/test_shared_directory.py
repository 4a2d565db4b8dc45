"""The files of JSON rows that the processes under `diagnostics run` append to."""

from diagnostics.storage.shared_directory import append_row, read_rows


def test_rows_are_read_in_the_order_of_appending(tmp_path):
    path, rows = tmp_path / "rows", [[1, "é\n"], [2, {"line": None}]]
    assert read_rows(path) == []
    for row in rows:
        append_row(path, row)
    assert read_rows(path) == rows


def test_truncated_row_is_skipped(tmp_path):
    path = tmp_path / "rows"
    append_row(path, [1, "status"])
    append_row(path, [2, "status"])
    path.write_bytes(path.read_bytes()[:-4])
    assert read_rows(path) == [[1, "status"]]
