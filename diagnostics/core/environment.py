"""The environment variables that the recorder reads. Each is parsed again only when it changes."""

import os
from collections.abc import Callable
from typing import Any

from diagnostics.core.source_files import to_absolute_path

# The dict behind `os.environ`. Looking up a missing key in it is ten times faster.
RAW_ENVIRON: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]


class EnvironmentVariable[T]:
    """A cached variable. `parse` receives its stripped text at import and after each change."""

    def __init__(self, name: str, parse: Callable[[str], T]) -> None:
        self.name = name
        self.key = os.environ.encodekey(name)
        self._parse = parse
        self._reload()

    def get(self) -> T:
        if RAW_ENVIRON.get(self.key) is not self._raw:
            self._reload()
        return self._value

    def _reload(self) -> None:
        raw = RAW_ENVIRON.get(self.key)
        self._value = self._parse("" if raw is None else os.fsdecode(raw).strip())
        self._raw = raw


def parse_patterns(setting: str) -> tuple[str, ...]:
    """Split the comma-separated `setting` into glob patterns."""
    return tuple(pattern.strip() for pattern in setting.split(",") if pattern.strip())


def _parse_log_patterns(setting: str) -> tuple[str, ...]:
    if setting.lower() in ("0", "false", "no", "off"):
        return ()
    return ("*",) if setting.lower() in ("1", "true", "yes", "on") else parse_patterns(setting)


LOG = EnvironmentVariable("DIAGNOSTICS_LOG", _parse_log_patterns)
# Made absolute when parsed, so that a later `chdir` does not affect it.
DIR = EnvironmentVariable(
    "DIAGNOSTICS_DIR", lambda path: path and to_absolute_path(os.path.expanduser(path))
)

_RANK_KEYS = tuple(
    map(os.environ.encodekey, ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"))
)


def get_rank() -> int | None:
    """Return this process's rank in a distributed job, if its launcher has set one."""
    for key in _RANK_KEYS:
        if (raw := RAW_ENVIRON.get(key)) is not None:
            text = os.fsdecode(raw)
            if text.isdecimal() and len(text) < 10:
                return int(text)
    return None
