"""Marks the sessions that a tool, such as a quantizer, creates for its own work."""

from contextvars import ContextVar
from typing import Any

import attrs


@attrs.define
class ToolRun:
    """A tool call in progress. The call is checked end to end, so its internal sessions are not."""

    first_feed: dict[str, Any] | None = None
    """The inputs of the first run of its sessions, which are calibration data for a quantizer."""


CURRENT_TOOL: ContextVar[ToolRun | None] = ContextVar("ONNX tool", default=None)
