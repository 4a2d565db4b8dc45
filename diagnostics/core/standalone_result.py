"""One record outside any log: as a minimal run, as a sarif-om object, or as terminal text."""

from typing import TYPE_CHECKING

from diagnostics.core.notifications import ignore_notification
from diagnostics.core.record import Record
from diagnostics.core.sarif_locations import NO_SIDECAR_FILES, LocationBuilder
from diagnostics.core.sarif_result import ResultBuilder
from diagnostics.core.source_files import to_absolute_path
from diagnostics.rules.rule import build_descriptor
from diagnostics.sarif import regions, uris
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import escape_nested_surrogates

if TYPE_CHECKING:
    from sarif_om import Result


def build_standalone_run(record: Record, source_root: str) -> tuple[Json, Json]:
    """Return the minimal run that is needed to render `record`, and the record's result."""
    result = ResultBuilder(
        LocationBuilder(source_root, NO_SIDECAR_FILES), ignore_notification
    ).build(record)
    run = {
        "tool": {"driver": {"name": "", "rules": [build_descriptor(record.rule)]}},
        "originalUriBaseIds": {uris.SOURCE_ROOT: uris.build_base_location(source_root)},
        "columnKind": regions.COLUMN_KIND,
    }
    return run, escape_nested_surrogates(result)


def convert_to_model(record: Record) -> Result:
    from diagnostics.sarif.om import to_model

    return to_model(build_standalone_run(record, to_absolute_path())[1], "result")


def render_record(record: Record, color: bool, width: int | None, verbose: bool) -> str:
    from diagnostics.render.terminal.report import render_result

    source_root = (record.recorder and record.recorder.source_root) or to_absolute_path()
    return render_result(*build_standalone_run(record, source_root), color, width, verbose)
