"""Exit statuses and error output shared by all commands."""

import sys

from diagnostics.render.safe_text import sanitize_text
from diagnostics.sarif.errors import SizeLimitError

SUCCESS = 0
CHECK_FAILED = 1
COULD_NOT_RUN = 2


class CommandError(Exception):
    """The command could not run. Its message is printed as one line, and the exit status is 2."""


def format_error(error: Exception) -> str:
    """Return the message of `error`. For an `OSError`, that is its filename and cause."""
    if isinstance(error, OSError) and error.strerror:
        cause = error.strerror[0].lower() + error.strerror[1:]
        return cause if error.filename is None else f"{error.filename}: {cause}"
    if isinstance(error, SizeLimitError):
        return f"{error} (increase --max-size)"
    return str(error)


def sanitize_line(text: str) -> str:
    """Return untrusted `text` as one line without control characters or CI commands."""
    return sanitize_text(" ".join(text.splitlines()))


def print_to_stderr(text: str) -> None:
    """Print `text` to standard error as one sanitized line."""
    print(sanitize_line(text), file=sys.stderr)
