"""Redaction of credentials, because logs are uploaded to CI and attached to bug reports.

Every pattern is possessive or bounded, and a scan resumes after the text that it has consumed, so
redaction takes linear time.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

REDACTED = "<hidden>"
MIN_SECRET_LENGTH = 8

# Matched against a name in snake case. Compilers have many `tokens`, `keys` and `passes`, so those
# words count only where another one makes them a credential.
_SECRET_NAME = (
    r"passw(?:or)?d|pass_?phrase|secret|credential|authori[sz]ation|cookie|bearer"
    r"|token(?![a-z])|(?:api|access|auth|refresh|gh|github|hf)_?tokens|(?:db|user|admin)_pass(?![a-z])"
    r"|(?:api|access|account|private|signing|ssh|license|encryption|subscription|session"
    r"|master|client|aws|openai|anthropic|azure|wandb)_?key"
    r"|(?<![a-z])(?:o?auth2?|pwd?|jwt|dsn|creds)(?![a-z])"
)
# A lowercase text that has none of these substrings has no credential.
_KEYWORDS = (
    *("pass", "pw", "secret", "cred", "auth", "cookie", "bearer", "token", "key", "jwt", "dsn"),
    *("sig", "hmac", ":/", "-u"),
)
# A name and its separator: `name=`, `"name": `, `name = `, `--name ` or `'--name', `.
_NAME = r"""(?x)
    (?<![\w-]) (?P<name>[\w-]++)
    (?: (?P<quote>\\?["'])?+ (?P<operator>[ \t]*+(?:=(?!=)|:(?![:/])))[ \t]*+
      | ["'],[ ]*+(?=["'])
      | [ \t]++(?!-) )
"""
_OPENING_QUOTE = r"""[bru]?(\"\"\"|\'\'\'|\\?["'])"""
_UNQUOTED_VALUE = r"""[^\s&;"'\\]*+"""
_HEADER_VALUE = r"""[^\r\n"'\\]*+"""
_HEADER_NAME = r"(?i)(?:authori[sz]ation|cookie)$"
_PASSWORD_NAME = r"(?i)pass(?:w(?:or)?d|[-_]?phrase)$"
_SIGNED_URL_PARAMETER = r"(?i)(?:.*-)?(?:sig|signature|hmac|key)"
# These names are also common for a lexer's tokens.
_AMBIGUOUS_NAME = r"(?i)(?:(?:next|last|prev|current|bos|eos|pad|unk|sep|cls|mask)_)?token"
_RANDOM_VALUE = r"(?=\D*+\d)[\w.+/=~-]++"
_LITERALS = frozenset(("None", "null", "True", "true", "False", "false"))
# `pathlib` collapses the two slashes after the scheme.
_URL = r"""(?::/(?:/|(?<=[a-z0-9]{2}:/)))((?:(?!://)[^\s"<>])*+)"""
_HOST_AND_PORT = r"\[.*|[^:]*+(?::\d++)?"
_MIN_TOKEN_USERNAME_LENGTH = 16
_MAX_URL_LENGTH = 2**16

type _Span = tuple[int, int]


@functools.lru_cache(1024)
def is_secret_name(name: str) -> bool:
    """Return whether `name` denotes a credential, like `password`, `hfToken` or `X-Api-Key`."""
    snake_case_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", name).lower()
    return re.search(_SECRET_NAME, snake_case_name) is not None


def is_secret_key(key: object) -> bool:
    """Return whether `key`, a mapping key of any type, denotes a credential."""
    if type(key) is bytes:
        key = key[:100].decode(errors="replace")
    return isinstance(key, str) and is_secret_name(str.__str__(key)[:100])


def may_be_secret(value: object) -> bool:
    """Return whether `value` is a string that is long enough to redact under a secret name."""
    return issubclass(type(value), str) and str.__len__(value) >= MIN_SECRET_LENGTH  # type: ignore[arg-type]


def redact(text: str, preserve_columns: bool = False) -> str:
    """Replace each credential in `text` with `REDACTED`. Return `text` itself if it has none.

    With `preserve_columns`, each character of a credential is replaced with an asterisk instead.
    """
    if not ("=" in text or ":" in text or "-" in text or "earer " in text):
        return text
    lowercase_text = text.lower()
    for keyword in _KEYWORDS:
        if keyword in lowercase_text:
            break
    else:
        return text
    fragments, position = [], 0
    for start, end in sorted([*_find_url_credentials(text), *_find_named_values(text)]):
        if start >= position or (preserve_columns and end > position):
            secret = text[max(start, position) : end]
            fragments.append(text[position:start])
            fragments.append(re.sub(r"[^\r\n]", "*", secret) if preserve_columns else REDACTED)
        position = max(position, end)
    return "".join(fragments) + text[position:] if fragments else text


def redact_prefix(text: str, max_length: int) -> str:
    """Return at most `max_length` characters of `redact(text)`, without scanning all of `text`."""
    end = 2 * max_length
    if len(text) > end and ":/" in text[:end]:  # Only a later `@` identifies a URL's password.
        end += len(text[end : end + _MAX_URL_LENGTH].partition(" ")[0])
    if len(text) <= end:
        return redact(text)[:max_length]
    padding = "0" * MIN_SECRET_LENGTH  # A truncated value must still count as long enough.
    return redact(text[:end] + padding).removesuffix(padding)[:max_length]


def redact_json(value: Any, is_secret: bool = False) -> Any:
    """Return a redacted copy of the JSON `value`. `is_secret` means that its key is secret."""
    if isinstance(value, str):
        return REDACTED if is_secret and may_be_secret(value) else redact(value)
    if isinstance(value, dict):
        return {
            redact(key): redact_json(item, is_secret or is_secret_key(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            redact_json(item, is_secret or is_secret_flag(previous))
            for previous, item in zip([None, *value], value, strict=False)
        ]
    return value


def is_secret_flag(argument: object) -> bool:
    """Return whether `argument` is a command-line option whose value is the next argument."""
    is_flag = type(argument) is str and argument.startswith("-") and "=" not in argument
    return is_flag and is_secret_key(argument)


def _find_url_credentials(text: str) -> Iterator[_Span]:
    """Yield the span of each password or token in the user information of a URL in `text`."""
    for match in re.finditer(_URL, text) if "@" in text else ():
        user, colon, password = _get_user_information(match[1]).partition(":")
        start = match.start(1)
        end = start + len(user + colon + password)
        if len(user) >= (_MIN_TOKEN_USERNAME_LENGTH if password else MIN_SECRET_LENGTH):
            yield start, end
        elif password:
            yield end - len(password), end


def _get_user_information(url: str) -> str:
    """Return what precedes the host in `url`, which has no scheme.

    Passwords are often not percent-encoded, so `@` and `/` may occur in them.
    """
    authority = re.split("[/?#]", url, maxsplit=1)[0]
    user_information, _, host = authority.rpartition("@")
    if user_information:
        is_complete = ":" not in user_information or "." in host or ":" in host
    else:
        is_complete = re.fullmatch(_HOST_AND_PORT, host) is not None
    return user_information if is_complete else url.rpartition("@")[0]


def _find_named_values(text: str) -> Iterator[_Span]:
    """Yield the span of each credential in `text` that follows a secret name."""
    search_name, position = re.compile(_NAME).search, 0
    while match := search_name(text, position):
        position = match.end()
        if _is_secret_name_match(match):
            start, position = _find_value(match)
            if _is_secret_value(match, text[start:position]):
                yield start, position


def _is_secret_name_match(match: re.Match[str]) -> bool:
    """Return whether `match`, of `_NAME`, is a name or a flag that a credential may follow."""
    name = match["name"][-100:]
    if match["operator"] is None:
        is_user_flag = name in ("-u", "--user")
        return is_user_flag or name in ("Bearer", "bearer") or is_secret_flag(name)
    is_parameter = match.string[match.start() - 1 : match.start()] in ("?", "&", ";")
    is_signature = is_parameter and re.fullmatch(_SIGNED_URL_PARAMETER, name) is not None
    return is_signature or is_secret_name(name)


def _find_value(match: re.Match[str]) -> _Span:
    """Return the span of the value after the name in `match`, without its quotes."""
    text, start = match.string, match.end()
    if opening := re.compile(_OPENING_QUOTE).match(text, start):
        start, quote = opening.end(), re.escape(opening[1])
        character = "." if len(opening[1]) == 3 else r"[^\n]"
        pattern = rf"(?s)(?:(?!{quote})(?:\\.|{character}))*+"
    else:
        is_header = match["operator"] and re.search(_HEADER_NAME, match["name"][-100:])
        pattern = _HEADER_VALUE if is_header else _UNQUOTED_VALUE
    value = re.compile(pattern).match(text, start)
    assert value is not None
    # Punctuation after an unquoted value belongs to the surrounding text.
    return start, start + len(value[0] if opening else value[0].rstrip(",.)]} "))


def _is_secret_value(match: re.Match[str], value: str) -> bool:
    """Return whether `value` is a credential, and not prose or source code with that syntax."""
    name, operator = match["name"][-100:], match["operator"]
    if name in ("-u", "--user"):
        return re.fullmatch(r"[^:/]++:[^/\\].*", value) is not None
    if not value or value in _LITERALS or value == REDACTED:
        return False
    is_quoted = match.string.startswith(("'", '"', "\\"), match.end())
    is_prose = operator == ":" and not match["quote"]
    is_code = operator not in (None, ":") and not is_quoted
    if is_code and (value == name or re.match(r"[A-Za-z_][A-Za-z_.]*+[(\[]", value)):
        return False
    is_weak_evidence = is_prose or (is_code and operator != "=")
    if name.lower() == "bearer" or (is_weak_evidence and re.fullmatch(_AMBIGUOUS_NAME, name)):
        return len(value) >= MIN_SECRET_LENGTH and re.fullmatch(_RANDOM_VALUE, value) is not None
    is_password = re.search(_PASSWORD_NAME, name) is not None and not is_prose
    return len(value) >= MIN_SECRET_LENGTH or (is_password and (is_quoted or not value.isdecimal()))
