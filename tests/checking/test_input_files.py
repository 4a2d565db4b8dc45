import zipfile

import pytest

from diagnostics.checking.inputs import InputFiles
from tests.support import needs

np = needs.require_module("numpy")
onnx = needs.require_module("onnx")


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_archives_and_test_directories_are_read_in_order_at_first_use(tmp_path):
    files = InputFiles(["a.npz", "set"])
    np.savez("a.npz", x=[1])
    (tmp_path / "set").mkdir()
    for index in range(11):
        tensor = onnx.numpy_helper.from_array(np.int64(index), "" if index else "first")
        onnx.save_tensor(tensor, f"set/input_{index}.pb")
    archive, directory = files
    assert archive["x"].tolist() == [1]
    assert (next(iter(directory)), list(directory.values())) == ("first", list(range(11)))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing.npz", "missing.npz: No such file"),
        ("text.npz", "text.npz: not an .npz file"),
        ("other.zip", "other.zip: expected arrays, got the entry 'notes'"),
        ("pickled.npz", "pickled.npz: not an .npz file"),
        (".", "got a directory without input_0.pb"),
        ("broken", "input_0.pb: not an ONNX tensor"),
        ("gap", "input_0.pb: file not found"),
    ],
)
def test_bad_file_is_named_with_the_cause(path, message, tmp_path):
    (tmp_path / "text.npz").write_text("x")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("notes", "x")
    np.savez("pickled.npz", x=np.array([{}]))
    for directory, index in ("broken", 0), ("gap", 1):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / f"input_{index}.pb").write_text("x")
    with pytest.raises(ValueError, match=message):
        InputFiles([path]).validate()
