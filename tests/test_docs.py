"""The manual's examples produce the documented output, and its reference and links are current.

A page's code blocks run in order, in one directory. A block with a `title` is saved under that
name, and a Python block without one is saved as `example.py` and run. In a `console` block, each
`$` line is run and must exit with 0, or with the status in its `# exits N` comment. Any lines below
it are its complete output, where `...` matches any text.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.needs import ROOT

README = ROOT / "README.md"
GUIDE = sorted((ROOT / "docs").glob("*.md"))
REFERENCE = sorted((ROOT / "docs" / "reference").glob("*.md"))
PAGES = [README, *GUIDE, *REFERENCE]
MAX_GUIDE_WORDS = 12_000
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.M | re.S)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
# Nondeterministic output: a duration, its bar, and the padding that aligns them.
DURATION = re.compile(r" *\b[\d.,]+ (?:ns|µs|ms|s)\b[ ━╸]*")
# Maps a keyword in a page's examples to the module that they then require.
OPTIONAL_MODULES = {
    "torch": "torch",
    "onnx_": "onnx_ir",
    "--check-outputs": "onnxruntime",
    "xdsl": "xdsl",
    "dask": "distributed",
    "opentelemetry": "opentelemetry.sdk",
}
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "diagnostics").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def run_command(command, directory, expected_status=0):
    """Run `command`, assert its exit status, and return its interleaved stdout and stderr."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        command,
        cwd=directory,
        env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
    )
    assert process.returncode == expected_status, f"{command}\n{process.stdout}"
    return process.stdout


def matches_output(documented, actual):
    """Return whether `actual` equals `documented`, ignoring durations and text at a `...`."""

    def normalize_output(text):
        lines = DURATION.sub(" TIME ", text).strip().splitlines()
        return "\n".join(line.rstrip() for line in lines)

    fragments = re.split(r"\s*\.\.\.\s*", normalize_output(documented))
    return (
        re.fullmatch(".*?".join(map(re.escape, fragments)), normalize_output(actual), re.S)
        is not None
    )


def find_runnable_blocks(page):
    """Return the `(language, title, code)` of each block in `page` that is saved or run."""
    if page.name == "api.md":  # Its blocks are signatures, and doctests that are run separately.
        return []
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [block for block in blocks if block[1] or block[0] in ("python", "console")]


@pytest.mark.parametrize(
    ("documented", "actual", "expected"),
    [
        ("fuse  12 µs ━━╸  1 error", "fuse 1.3 ms ━━━━ 1 error\n", True),
        ("first\n...\nlast", "first\nsecond\nthird\nlast", True),
        ("fuse  12 µs ━━╸  1 error", "fuse 1.3 ms ━━━━ 2 errors", False),
        ("first", "first\nsecond", False),
        ("  ^^^", "x\n  ^^^", False),
        ("x = y\n    ^", "x = y\n^", False),
    ],
)
def test_documented_output_may_differ_only_in_durations_and_at_an_ellipsis(
    documented, actual, expected
):
    assert matches_output(documented, actual) is expected


@pytest.mark.parametrize(
    "page", list(filter(find_runnable_blocks, PAGES)), ids=lambda page: page.name
)
def test_examples_produce_the_documented_output(page, tmp_path):
    run_examples(
        [block for block in find_runnable_blocks(page) if not has_upstream_bug(block)], tmp_path
    )


def test_example_of_the_upstream_bug_in_torch_compile(tmp_path):
    torch = needs.require_module("torch")
    needs.require_program("g++")
    image = torch.arange(50, 250, dtype=torch.uint8).reshape(2, 100)
    if torch.equal(torch.compile(lambda x: (x + 1).amin(1))(image), (image + 1).amin(1)):
        pytest.skip("torch has fixed the bug that the manual shows")
    run_examples(
        [*filter(has_upstream_bug, find_runnable_blocks(ROOT / "docs/wrong-outputs.md"))], tmp_path
    )


def has_upstream_bug(block):
    return "darkest.py" in "".join(block)


def run_examples(blocks, tmp_path):
    """Save or run each of `blocks` in `tmp_path`, and compare the output of console blocks."""
    for keyword, module in OPTIONAL_MODULES.items():
        if any(keyword in code for _, _, code in blocks):
            needs.require_module(module)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for language, title, code in blocks:
        if title or language == "python":
            file = tmp_path / (title or "example.py")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code, encoding="utf-8")
            if not title:
                run_command([sys.executable, file.name], tmp_path)
            continue
        for command, documented in COMMAND.findall(code):
            status = re.search(r"# exits (\d+)$", command)
            bash = [needs.require_program("bash"), "-c", command]
            actual = run_command(bash, tmp_path, int(status[1]) if status else 0)
            assert not documented or matches_output(documented, actual), f"$ {command}\n{actual}"


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = needs.require_module(name)
    examples = doctest.DocTestFinder().find(module)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    outcomes = [runner.run(example) for example in examples]
    assert sum(outcome.attempted for outcome in outcomes) > 0
    assert sum(outcome.failed for outcome in outcomes) == 0


def test_api_reference_is_current():
    api_reference = needs.require_module("docs.api_reference")
    for module_name in api_reference.MODULES:
        needs.require_module(module_name)
    committed = api_reference.PAGE.read_text(encoding="utf-8")
    assert committed == api_reference.render_page(), "run: python docs/api_reference.py"


def test_readme_links_to_every_page_and_to_nothing_else():
    links = set(re.findall(r"\]\((?!http)([^)#]+)", README.read_text(encoding="utf-8")))
    assert [link for link in links if not (ROOT / link).exists()] == []
    assert {page.relative_to(ROOT).as_posix() for page in GUIDE + REFERENCE} <= links


def test_guide_is_within_the_word_limit():
    word_count = sum(len(page.read_text(encoding="utf-8").split()) for page in GUIDE)
    assert 0 < word_count <= MAX_GUIDE_WORDS
