"""Conversion between paths and URIs, and resolution of an `artifactLocation` to a file."""

import ipaddress
import os
import posixpath
import re
from pathlib import PureWindowsPath
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from diagnostics.sarif.io import resolve_symlinks, stat_or_none
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import escape_surrogates

SOURCE_ROOT = "SRCROOT"
LOG_DIRECTORY_BASE = "LOGDIR"
SNAPSHOT_DIRECTORY_SUFFIX = ".snapshots"

_ROOTED = re.compile(r"/|[A-Za-z][A-Za-z0-9+.-]*:")
_URL = re.compile(r"(?!(?ai:file):)[A-Za-z][A-Za-z0-9+.-]+:")
_FILE_SCHEME = re.compile(r"\A(?ai:file):(//(?ai:localhost)?(?=/|[A-Za-z]:))?")
_DRIVE = re.compile(r"\A/?([A-Za-z])[:|](?=/)")
_MAX_BASE_CHAIN_LENGTH = 64
_NEEDS_NO_ESCAPE = re.compile(r"[A-Za-z0-9._~/-]+")
_WINDOWS_ABSOLUTE = re.compile(r"[A-Za-z]:[\\/]|\\\\[^\\/]+[\\/]")
# A single letter before the colon is a drive, and `aten::add` or `a:b.py` is not a URI.
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://|urn:|mailto:|file:/")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_AUTHORITY = r"([\w.~%!$&'()*+,;=:-]*@)?([\w.~%-]*|\[(?P<v6>[\da-fA-F:.]+)\])(:\d{1,5})?"


def is_pseudo_file(name: str) -> bool:
    """Return whether `name` is like `<stdin>`, which Python uses for code with no file."""
    return name.startswith("<") and ">" in name


def to_absolute_uri(text: str) -> str | None:
    """Return `text` as a valid, percent-encoded absolute URI, or None if it is not one."""
    if not _URI.match(text):
        return None
    try:
        parts = urlsplit(text)
        host = _percent_encode(parts.netloc, "[]")
        authority = re.fullmatch(_AUTHORITY, host)
        if authority is None:
            return None
        if authority["v6"]:
            ipaddress.IPv6Address(authority["v6"])
    except ValueError:
        return None
    has_authority = text[len(parts.scheme) :].startswith("://")
    uri = f"{parts.scheme}://{host}" if has_authority else f"{parts.scheme}:"
    uri += _percent_encode(parts.path)
    uri += f"?{_percent_encode(parts.query)}" if parts.query else ""
    return uri + (f"#{_percent_encode(parts.fragment)}" if parts.fragment else "")


def to_absolute_path(path: str | os.PathLike[str]) -> str:
    """Like `os.path.abspath`, but `link/..` is the parent of the symlink's target, as on disk."""
    before, parent_segment, after = f"{os.fspath(path)}/".rpartition("/../")
    lexical = os.path.abspath(path)
    if parent_segment and (real := resolve_symlinks(before + parent_segment)) != resolve_symlinks(
        os.path.abspath(before + parent_segment)
    ):
        return os.path.normpath(os.path.join(real, after))
    return lexical


def to_local_path(path_or_uri: str, root: str) -> str | None:
    """Return the absolute local path for `path_or_uri`, or None if it is not on this machine."""
    if path_or_uri.startswith("file:///"):
        path_or_uri = uri_to_path(path_or_uri, errors="surrogateescape")
    elif to_absolute_uri(path_or_uri):
        return None
    if _WINDOWS_ABSOLUTE.match(path_or_uri) and os.name != "nt":
        return None
    path = to_absolute_path(os.path.join(root, path_or_uri))
    if "\\" in path and not stat_or_none(path):  # A relative path, written on Windows.
        return to_absolute_path(os.path.join(root, path_or_uri.replace("\\", "/")))
    return path


def get_path_from_root(root: str, path: str) -> str | None:
    """Return `path` relative to `root`, with forward slashes, or None if it is outside `root`."""
    if root == "/":
        return to_resolved_path(path).lstrip("/") or None
    lexical = get_relative_path(to_resolved_path(root), to_resolved_path(path))
    return lexical or get_relative_path(
        to_resolved_path(resolve_symlinks(root)), to_resolved_path(resolve_symlinks(path))
    )


def build_artifact_location(path_or_uri: str, root: str) -> Json:
    """Return an `artifactLocation` for `path_or_uri`, relative to `root` if possible."""
    path = to_local_path(path_or_uri, root)
    if path is None:
        return {"uri": to_absolute_uri(path_or_uri) or to_file_uri(path_or_uri)}
    relative = get_path_from_root(root, path)
    # VS Code does not resolve a relative URI with percent-encoding in it.
    if relative is not None and _NEEDS_NO_ESCAPE.fullmatch(relative):
        return {"uri": relative, "uriBaseId": SOURCE_ROOT}
    return {"uri": to_file_uri(path)}


def to_file_uri(path: str) -> str:
    """Return the `file:` URI of `path`, an absolute local or Windows path."""
    if _WINDOWS_ABSOLUTE.match(path):
        return path_to_uri(PureWindowsPath(path).as_posix())
    return "file:///" + quote(_encode_path(path.lstrip("/")))


def build_base_location(directory: str) -> Json:
    # SARIF 3.14.14: a base URI ends with a slash.
    return {"uri": to_file_uri(directory).removesuffix("/") + "/"}


def _percent_encode(component: str, extra_safe: str = "") -> str:
    return quote(_encode_path(_LONE_PERCENT.sub("%25", component)), "%/?:@!$&'()*+,;=" + extra_safe)


def _encode_path(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return escape_surrogates(text).encode()


class File(NamedTuple):
    """Three paths for one file, each decoded and with forward slashes. A URL is left unchanged."""

    path: str
    """For display: relative to the working directory if it is inside it, else `portable`."""
    portable: str
    """Relative to the run's root if it has one, and therefore equal in every checkout."""
    resolved: str
    """The path with its base URIs applied. It is absolute if the log defines those bases."""


class FileResolver:
    """Resolves the artifact locations of one run, and caches the results."""

    def __init__(self, run: Json, log_directory: str | os.PathLike[str] | None = None) -> None:
        self._artifacts: list[Json] = run.get("artifacts", [])
        self._bases: dict[str, Json] = run.get("originalUriBaseIds", {})
        self._log_directory = None if log_directory is None else to_resolved_path(log_directory)
        self._working_directory = to_resolved_path(os.curdir)
        roots = (base for name, base in self._bases.items() if name != LOG_DIRECTORY_BASE)
        self._roots = sorted((uri_to_path(root.get("uri", "")) for root in roots), key=len)
        self._cache: dict[tuple[str, str | None], File] = {}

    def resolve(self, location: Json) -> File | None:
        """Return the file of the `artifactLocation` `location`, by its URI or index, or None."""
        if "uri" not in location:
            location = get_item(self._artifacts, location.get("index")).get("location", {})
            if "uri" not in location:
                return None
        key = location["uri"], location.get("uriBaseId")
        return self._cache.get(key) or self._cache.setdefault(key, self._resolve_uri(*key))

    def _resolve_uri(self, uri: str, base_id: str | None) -> File:
        root, path = self._split_base(uri, base_id)
        resolved = _normalise_path(posixpath.join(root, path))
        if _ROOTED.match(path):
            portable = next(
                filter(None, (get_relative_path(base, resolved) for base in self._roots)), resolved
            )
        else:
            portable = _normalise_path(path)
        return File(
            get_relative_path(self._working_directory, resolved) or portable, portable, resolved
        )

    def _split_base(self, uri: str, base_id: str | None) -> tuple[str, str]:
        """Return the absolute base of `uri`, or "", and the path from it (SARIF 3.4.4, 3.14.14)."""
        path = uri_to_path(uri)
        seen: set[str] = set()
        while base_id and base_id not in seen and not _ROOTED.match(path):
            if (
                base_id == LOG_DIRECTORY_BASE and self._log_directory
            ):  # The log may have been moved.
                return self._log_directory, path
            base = self._bases.get(base_id, {})
            prefix = uri_to_path(base.get("uri", ""))
            if _ROOTED.match(prefix) or len(seen) == _MAX_BASE_CHAIN_LENGTH:
                return prefix, path
            seen.add(base_id)
            path, base_id = posixpath.join(prefix, path), base.get("uriBaseId")
        return "", path


def get_item(items: list[Json], index: int | None) -> Json:
    """Return `items[index]`, or `{}` if `index` is None, negative or out of range."""
    return items[index] if index is not None and 0 <= index < len(items) else {}


def uri_to_path(uri: str, errors: str = "replace") -> str:
    """Convert a file URI, or a path used as a URI, to a path. Other URLs are unchanged.

    >>> uri_to_path("file:///c%3A/my%20app/a.py"), uri_to_path("src\\\\a.py")
    ('C:/my app/a.py', 'src/a.py')
    """
    if _URL.match(uri):
        return uri
    path = unquote(_FILE_SCHEME.sub("", uri.replace("\\", "/")), errors=errors).replace("\\", "/")
    return _DRIVE.sub(lambda drive: f"{drive[1].upper()}:", path)


def is_url(uri: str) -> bool:
    """Return whether `uri` has a scheme other than `file`."""
    return _URL.match(uri) is not None


def is_rooted(uri: str) -> bool:
    """Return whether `uri`, a URI or path, starts with a scheme, a drive or a slash."""
    return _ROOTED.match(uri) is not None


def path_to_uri(path: str) -> str:
    """Convert `path` to a URI. This is the inverse of `uri_to_path`.

    >>> path_to_uri("C:/my app/a.py"), path_to_uri("src/100%.py")
    ('file:///C:/my%20app/a.py', 'src/100%25.py')
    """
    if _URL.match(path):
        return quote(_LONE_PERCENT.sub("%25", path), safe="%:/?#@&=+,;")
    if not _ROOTED.match(path):
        return quote(path)
    prefix = "file:" if path.startswith("//") else "file://" if path[0] == "/" else "file:///"
    return prefix + quote(_encode_path(path), safe="/:")


def get_snapshot_directory_name(log_name: str) -> str:
    """Return the name of the snapshot directory of `log_name`: URI-safe, and unique to that log."""
    safe = re.sub(r"[^A-Za-z0-9._-]", "_", log_name)
    if safe != log_name:
        import hashlib  # Slow to import, and seldom needed.

        safe += "-" + hashlib.sha256(os.fsencode(log_name)).hexdigest()[:6]
    return safe + SNAPSHOT_DIRECTORY_SUFFIX


def to_resolved_path(path: str | os.PathLike[str]) -> str:
    """Return the local `path` in the form of `File.resolved`."""
    return to_absolute_path(path).replace(os.sep, "/")


def is_windows_path(path: str) -> bool:
    """Return whether `path`, in the form of `File.resolved`, is a case-insensitive Windows path."""
    return path.startswith("//") or _DRIVE.match(path) is not None


def get_relative_path(directory: str, path: str) -> str | None:
    """Return `path` relative to `directory`, or None if it is not inside it."""
    prefix = directory.rstrip("/") + "/"
    start, relative_path = path[: len(prefix)], path[len(prefix) :]
    is_inside = start.lower() == prefix.lower() if is_windows_path(prefix) else start == prefix
    return relative_path if is_inside and relative_path and prefix != "/" else None


def _normalise_path(path: str) -> str:
    return path if not path or _URL.match(path) else posixpath.normpath(path)
