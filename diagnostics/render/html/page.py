"""`show --format html`: combines the templates, styles, scripts and data in one file."""

import base64
import hashlib
import json

from markupsafe import Markup

from diagnostics.render.html.data import PageData
from diagnostics.render.html.slowest_passes import find_slowest_passes
from diagnostics.render.html.templating import get_environment, read_asset
from diagnostics.render.model.report import Report
from diagnostics.render.model.runs import Run, ToolNotification
from diagnostics.render.safe_text import escape_ci_commands, sanitize_json
from diagnostics.sarif.types import Json

_STYLE_NAMES = ("theme", "layout", "lists", "flame", "code")
# The scripts are concatenated into one module, so each may use the definitions of earlier ones.
_SCRIPT_NAMES = (
    *("log", "url_state", "widgets", "search", "results", "tree"),
    *("flame", "changes", "ir", "inspector", "main"),
)
# The data is most of a large page, so it bypasses the template engine, which would copy it.
# Escaped text has no `<`, so a log cannot contain this placeholder.
_DATA_PLACEHOLDER = "<!-- data -->"


def render_page(report: Report) -> str:
    """Return the HTML document for `report`. It loads no other resource."""
    style = "\n".join(read_asset(f"styles/{name}.css") for name in _STYLE_NAMES)
    script = "\n".join(read_asset(f"scripts/{name}.js") for name in _SCRIPT_NAMES)
    script_hash, style_hash = _compute_policy_hash(script), _compute_policy_hash(style)
    policy = (
        f"default-src 'none'; script-src '{script_hash}'; style-src '{style_hash}';"
        " base-uri 'none'; form-action 'none'"
    )
    data = PageData(report)
    reasons = report.get_failure_reasons()
    page = (
        get_environment()
        .get_template("page.html")
        .render(
            report=report,
            slowest_groups=find_slowest_passes(report, data.get_process_label),
            signal_reasons=[(run, reason) for run, reason in reasons if _was_killed(run, reason)],
            other_reasons=[
                (run, reason) for run, reason in reasons if not _was_killed(run, reason)
            ],
            get_process_label=data.get_process_label,
            skipped_count=sum(pass_.skipped for pass_ in data.pass_indexes),
            pass_indexes=data.pass_indexes,
            result_indexes=data.result_indexes,
            content_security_policy=policy,
            style=Markup(style),
            script=Markup(script),
            data=Markup(_DATA_PLACEHOLDER),
        )
    )
    head, _, tail = escape_ci_commands(page).partition(_DATA_PLACEHOLDER)
    return "".join((head, _encode_script_data(data.build()), tail, "\n"))


def _was_killed(run: Run, reason: ToolNotification) -> bool:
    """Return whether a signal terminated the invocation that `reason` belongs to."""
    invocation = run.invocations[reason.invocation_index]
    return "exitSignalName" in invocation or "exitSignalNumber" in invocation


def _compute_policy_hash(source: str) -> str:
    """Return the hash by which a content security policy allows the inline `source`."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _encode_script_data(data: Json) -> str:
    """Encode `data` as JSON that is safe inside a `<script>` element.

    `</` is escaped because it could close the element, and `<!` because it could open a comment
    that hides the closing tag.
    """
    encoded = json.dumps(data, separators=(",", ":"), check_circular=False)
    if "##" in encoded or "\x7f" in encoded:
        encoded = sanitize_json(encoded.encode()).decode()
    return encoded.replace("</", "<\\/").replace("<!", "\\u003c!")
