"""Times the generation of an HTML page of 20,000 results, and its loading in Chromium."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.harness import Row, compute_ratios, measure_process, run_interleaved
from diagnostics.sarif.types import Json
from tests.support.views import OFFLINE_FLAGS

RESULT_COUNT = 20_000
ROUND_COUNT = 3


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        log, page = Path(directory, "large.sarif"), Path(directory, "large.html")
        log.write_text(json.dumps(_build_log()))
        peer = shutil.which("sarif", path=Path(sys.executable).parent) or "sarif"
        show = [sys.executable, "-m", "diagnostics", "show", str(log)]
        commands = {
            "html": [*show, "--format", "html", "-o", str(page)],
            "text": show,
            "peer": [peer, "summary", str(log)],
        }
        usages = run_interleaved(
            {name: partial(measure_process, command) for name, command in commands.items()},
            ROUND_COUNT,
        )
        with sync_playwright() as driver:
            browser = driver.chromium.launch(
                executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
            )
            load_times, search_times = zip(
                *(_time_page_load(browser, page) for _ in range(ROUND_COUNT)), strict=True
            )
        size = f"{RESULT_COUNT:,} results and as many passes, {page.stat().st_size / 1e6:.0f} MB"

    seconds = {name: [usage.cpu_seconds for usage in samples] for name, samples in usages.items()}
    yield Row("page: loaded, and a result opened", "s", load_times, max_target=3, note=size)
    yield Row("page: a first search through all details", "s", search_times)
    yield Row("show --format html", "s", seconds["html"])
    slowdown = compute_ratios(seconds["html"], seconds["text"])
    yield Row("show --format html", "× show as text", slowdown, max_target=2.5)
    yield Row("show, as text", "× sarif summary", compute_ratios(seconds["text"], seconds["peer"]))


def _time_page_load(browser: Browser, path: Path) -> tuple[float, float]:
    """Return the seconds to load `path` and open a result, and the seconds to search it.

    These are wall times, because a user waits for them.
    """
    page = browser.new_page(offline=True)
    start_time = time.perf_counter()
    page.goto(path.as_uri())
    page.locator("#results .item").first.click()
    page.locator("#selection h2").first.wait_for()
    open_time = time.perf_counter()
    page.locator("#search").fill(f"tried-{RESULT_COUNT - 1}")
    page.get_by_role("status").get_by_text(f"1 of {RESULT_COUNT:,}", exact=True).wait_for()
    search_time = time.perf_counter()
    page.close()
    return open_time - start_time, search_time - open_time


def _build_log() -> Json:
    common_fields = {"durationNs": 900_000, "status": "ok", "parent": 0}
    passes = [{"name": "export", "startNs": 0, "durationNs": RESULT_COUNT * 10**6, "status": "ok"}]
    passes += [
        {"name": f"pass-{index % 40}", "startNs": index * 10**6, **common_fields}
        for index in range(RESULT_COUNT)
    ]
    instants = [
        {"result": index, "parent": index + 1, "startNs": index * 10**6}
        for index in range(RESULT_COUNT)
    ]
    timeline = {"format": 1, "passes": passes, "instants": instants, "counters": {}}
    run = {
        "tool": {"driver": {"name": "exporter"}},
        "results": [_build_result(index) for index in range(RESULT_COUNT)],
        "properties": {"diagnostics": timeline},
    }
    return {"version": "2.1.0", "runs": [run]}


def _build_result(index: int) -> Json:
    """Build a result whose content is unique to `index`, so that the page cannot deduplicate it."""
    text = f"No lowering for node n{index}."
    physical = {
        "artifactLocation": {"uri": f"layers/block_{index % 997}.py"},
        "region": {"startLine": index + 1, "snippet": {"text": f"y = fancy(x, {index})"}},
    }
    return {
        "ruleId": f"EX{index % 50:03}",
        "level": ("error", "warning", "note")[index % 3],
        "message": {"text": text, "markdown": f"{text}\n\n## Candidates\n\ntried-{index}"},
        "locations": [{"physicalLocation": physical}],
        "partialFingerprints": {"diagnostics/v1": f"{index:016x}"},
    }
