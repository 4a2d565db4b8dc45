"""Type aliases for SARIF as JSON data."""

from typing import Any

Json = dict[str, Any]

JsonPath = tuple[str | int, ...]
"""The keys and indexes that lead from a log to one of its values."""
