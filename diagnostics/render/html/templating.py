"""Loads the page's assets, and configures Jinja for its templates."""

import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from diagnostics.render import formatting
from diagnostics.render.html import excerpts, figures, links
from diagnostics.render.html.markdown import convert_to_html
from diagnostics.render.model.excerpts import lay_out_suggestion
from diagnostics.render.model.runs import Run
from diagnostics.render.safe_text import escape_controls, split_escaped_lines
from diagnostics.sarif.reader import SEVERITY
from diagnostics.sarif.types import Json


def read_asset(path: str) -> str:
    """Return the text of the file at `path`, which is relative to this package."""
    return resources.files(__package__).joinpath(path).read_text(encoding="utf-8")


@functools.cache
def get_environment() -> jinja2.Environment:
    """Return the Jinja environment. It escapes every value, and raises for an undefined name."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: read_asset(f"templates/{name}")),
        autoescape=True,
        finalize=_escape_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": formatting.format_count,
        "describe_timeline_damage": formatting.format_timeline_problem,
        "format_duration": formatting.format_duration,
        "format_pass_path": formatting.format_breadcrumbs,
        "sort_by_severity": lambda items: sorted(items, key=lambda item: -SEVERITY[item.level]),
        "format_level": formatting.get_level_label,
        "split_lines": split_escaped_lines,
        "linkify": lambda text, embedded: links.linkify(escape_controls(text), embedded=embedded),
        "format_plain_headline": links.format_plain_headline,
        "render_markdown": lambda markdown: Markup(convert_to_html(markdown)),
    }
    environment.globals |= {
        "format_exit_code": _format_exit_code,
        "format_exit_codes": _format_exit_codes,
        "format_total_time": _format_total_time,
        "render_fix_rows": _mark_safe(excerpts.render_fix_rows),
        "render_span": _mark_safe(excerpts.render_span),
        "lay_out_suggestion": lay_out_suggestion,
        "render_caption": _mark_safe(figures.render_caption),
        "render_location": _mark_safe(figures.render_location),
        "render_paragraph": _mark_safe(figures.render_paragraph),
        "render_source": _mark_safe(figures.render_source),
    }
    environment.tests["web_url"] = links.is_web_url
    return environment


def _mark_safe(render: Callable[..., str]) -> Callable[..., Markup]:
    """Wrap `render`, which returns escaped HTML, so that templates do not escape it again."""
    return lambda *arguments: Markup(render(*arguments))


def _format_exit_code(invocation: Json) -> str:
    """Return the exit code and its description, or "" if `invocation` has neither."""
    fields = (invocation.get(key, "") for key in ("exitCode", "exitCodeDescription"))
    return ": ".join(filter(None, map(str, fields)))


def _format_exit_codes(run: Run) -> str:
    """Return the exit code of each invocation, with its number if `run` has several."""
    codes = [_format_exit_code(invocation) for invocation in run.invocations]
    if len(codes) == 1:
        return codes[0]
    return "; ".join(f"{code} (invocation {index + 1})" for index, code in enumerate(codes) if code)


def _format_total_time(run: Run) -> str:
    """Return the wall time of `run`, as a lower bound if the log does not record its end."""
    if not (duration_ns := run.duration_ns):
        return ""
    is_lower_bound = any("endTimeUtc" not in invocation for invocation in run.invocations) or any(
        pass_.is_lower_bound for pass_ in run.timeline.passes
    )
    return formatting.format_duration(duration_ns, is_lower_bound)


def _escape_control_characters(value: Any) -> Any:
    return escape_controls(value) if type(value) is str else value
