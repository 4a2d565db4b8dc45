"""`show --format json`. It reads runs without building a `Report`, for speed on large logs."""

from collections import Counter
from collections.abc import Iterator, Sequence

from diagnostics.render.model.check_totals import StageCoverage, sum_check_totals
from diagnostics.render.safe_text import sanitize_json
from diagnostics.sarif.reader import RunReader, is_inactive
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import encode_json

_RESULTS_PER_CHUNK = 2000


def render_json(runs: Sequence[RunReader]) -> Iterator[bytes]:
    """Yield the counts, the runs and then one result per line, in chunks to limit memory use."""
    counts = Counter(
        "inactive" if is_inactive(result) else run.get_level(result)
        for run in runs
        for result in run.results
    )
    header: Json = {
        "errors": counts["error"],
        "warnings": counts["warning"],
        "notes": counts["note"],
        "inactive": counts["inactive"],
    }
    if checks := sum_check_totals(runs):
        header["checks"] = {
            key: getattr(checks, key) for key in ("agreed", "differed", "unchecked")
        }
        header["checks"]["stages"] = [_encode_stage(stage) for stage in checks.stages]
    header["runs"] = [_encode_run(run) for run in runs]
    yield sanitize_json(encode_json(header))[:-1] + b',"results":['
    separator = b"\n"
    for run in runs:
        for start in range(0, len(run.results), _RESULTS_PER_CHUNK):
            summaries = map(run.resolve_result, run.results[start : start + _RESULTS_PER_CHUNK])
            rows = [
                {"rule": rule, "level": level, "message": message, "path": path, "line": line}
                | ({"inactive": True} if inactive else {})
                for rule, level, message, path, line, inactive, _ in summaries
            ]
            # The replacement cannot match inside a JSON string, where quotes are escaped.
            lines = encode_json(rows)[1:-1].replace(b'},{"rule":', b'},\n{"rule":')
            yield separator + sanitize_json(lines)
            separator = b",\n"
    yield b"\n]}\n"


def _encode_stage(stage: StageCoverage) -> Json:
    fields = stage._asdict()
    fields["top1Agreement"] = fields.pop("top1_agreement")
    return fields


def _encode_run(run: RunReader) -> Json:
    counters = (run.timeline or {}).get("counters", {})
    fields = {"tool": run.tool_name, "failures": run.get_failures(), "counters": counters}
    return fields | ({"stopped": True} if run.was_stopped else {})
