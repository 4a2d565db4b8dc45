"""`Rule`, `Level` and `Tag`, and the conversion between a rule and a SARIF descriptor."""

import enum
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import attrs

from diagnostics.templates import format_fields


class Level(enum.IntEnum):
    """The severity of a diagnostic, as defined by SARIF.

    It is independent of the verbosity, which filters a diagnostic's log messages. The values match
    `logging`'s from DEBUG to ERROR, and `levels` is an alias of this class.
    """

    NONE = 10
    NOTE = 20
    WARNING = 30
    ERROR = 40


levels = Level

SARIF_NAMES = {level: level.name.lower() for level in Level}


def parse_level(value: object, origin: str) -> Level:
    """Convert a number or name to a `Level`, or raise a `ValueError` prefixed with `origin`."""
    if isinstance(value, str) and value.upper() in Level.__members__:
        return Level[value.upper()]
    if isinstance(value, int) and value in tuple(Level):
        return Level(value)
    raise ValueError(f"{origin}: expected Level.NONE, NOTE, WARNING or ERROR, got {value!r}")


def coerce_level(value: object, default: Level) -> Level:
    """Convert `value` to a `Level` without raising, for use while recording.

    A number is rounded down to a level. Return `default` if no level applies.
    """
    if isinstance(value, str):
        return Level.__members__.get(value.upper(), default)
    if isinstance(value, int):
        return max((level for level in Level if level <= value), default=default)
    return default


if TYPE_CHECKING:
    from sarif_om import ReportingDescriptor


class Tag(enum.Enum):
    """Subclass this to list your tags. Plain strings work as tags too."""


def _convert_level(value: Level) -> Level:
    return parse_level(value, "Rule(level=...)")


def _convert_tags(tags: Iterable[Tag | str]) -> tuple[Tag | str, ...]:
    return (tags,) if isinstance(tags, str | Tag) else tuple(tags)


def _defer_converters(cls: type, fields: list[attrs.Attribute[Any]]) -> list[attrs.Attribute[Any]]:
    """Remove the converters of `fields`; `__attrs_post_init__` calls them instead.

    A converter makes attrs import `inspect`, which is slow.
    """
    for field in fields:
        object.__setattr__(field, "converter", None)  # `field.evolve` would import `copy`.
    return fields


@attrs.frozen(slots=False, field_transformer=_defer_converters)
class Rule:
    """One kind of diagnostic.

    The template uses `str.format` syntax. `level` is the default, which a `report` call or the
    context's options can override. A template field cannot be named `level` or `location`,
    because those are parameters of `report`.

    >>> rule = Rule("EX001", "unsupported-op", "No lowering for {op}.", level=Level.ERROR)
    >>> rule.format_message(op="Gelu")
    'No lowering for Gelu.'
    """

    id: str
    name: str
    message_default_template: str
    short_description: str | None = None
    full_description: str | None = None
    full_description_markdown: str | None = None
    help_uri: str | None = None
    level: Level = attrs.field(default=Level.WARNING, kw_only=True, converter=_convert_level)
    tags: tuple[Tag | str, ...] = attrs.field(default=(), kw_only=True, converter=_convert_tags)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "level", _convert_level(self.level))
        object.__setattr__(self, "tags", _convert_tags(self.tags))
        for field in attrs.fields(Rule):
            value = getattr(self, field.name)
            must_be_string = field.type is str or (field.default is None and value is not None)
            if must_be_string and not isinstance(value, str):
                type_name = type(value).__name__
                raise TypeError(f"rule {self.id!r}: {field.name} must be a string, got {type_name}")
        if not self.id.strip():
            raise ValueError(f"rule {self.name!r} has an empty id (expected an id such as 'EX001')")
        if (reserved := _find_reserved_field(self.message_default_template)) is not None:
            raise ValueError(
                f"rule {self.id!r}: the template field {{{reserved}}} conflicts with "
                f"the {reserved}= parameter of report() (rename the field)"
            )

    def format_message(self, /, *args: Any, **kwargs: Any) -> str:
        """Return the message template formatted with `args` and `kwargs`."""
        return format_fields(self.message_default_template, args, kwargs)

    def format(self, /, level: Level, *args: Any, **kwargs: Any) -> tuple[Self, Level, str]:
        """Return `(rule, level, message)`, for `Diagnostic(*rule.format(level, ...))`."""
        return self, level, self.format_message(*args, **kwargs)

    def sarif(self) -> "ReportingDescriptor":
        """Return the rule as a sarif-om `ReportingDescriptor`."""
        from diagnostics.sarif.om import to_model

        return to_model(build_descriptor(self), "reportingDescriptor")

    @classmethod
    def from_sarif(cls, /, **descriptor: Any) -> Self:
        """Create a rule from a SARIF rule descriptor whose keys are in snake or camel case."""

        def get_nested(*path: str) -> Any:
            value: Any = descriptor
            for key in path:
                if not isinstance(value, Mapping):
                    return None
                first_word, *other_words = key.split("_")
                value = value.get(key, value.get(first_word + "".join(map(str.title, other_words))))
            return value

        identifier, template = get_nested("id"), get_nested("message_strings", "default", "text")
        if template is None:
            raise ValueError(
                f"rule {identifier!r} has no message (add message_strings.default.text)"
            )
        level = get_nested("default_configuration", "level") or Level.WARNING
        rule: Self = create_stored_rule(
            identifier,
            get_nested("name") or identifier,
            template,
            get_nested("short_description", "text"),
            get_nested("full_description", "text"),
            get_nested("full_description", "markdown"),
            get_nested("help_uri"),
            level=parse_level(level, f"rule {identifier!r}"),
            tags=get_nested("properties", "tags") or (),
            cls=cls,
        )
        return rule


def _find_reserved_field(template: str) -> str | None:
    """Return "level" or "location" if `template` has a field of that name, and otherwise None."""
    if "{level" not in template and "{location" not in template:
        return None
    match = re.search(r"\{(level|location)[}!:.\[]", template.replace("{{", ""))
    return match[1] if match else None


def create_stored_rule(
    id: str, name: str, template: str, *texts: Any, cls: type[Any] = Rule, **keywords: Any
) -> Any:
    """Create a rule that was read from a log, a journal or a catalogue.

    Unlike the constructor, this accepts reserved fields in `template`, so that stored files load.
    """
    if not isinstance(template, str) or _find_reserved_field(template) is None:
        return cls(id, name, template, *texts, **keywords)
    rule = cls(id, name, "", *texts, **keywords)
    object.__setattr__(rule, "message_default_template", template)
    return rule


def get_qualified_name(rule: Rule) -> str:
    """Return a name such as `E001 unused-name`, which distinguishes rules that share an id."""
    return f"{rule.id} {rule.name}"


def get_tag_names(tags: Iterable[object]) -> list[str]:
    """Return `tags` as strings, without duplicates."""
    from diagnostics.sarif.writer import escape_surrogates

    names = []
    for tag in tags:
        if isinstance(tag, enum.Enum):
            tag = tag.value if isinstance(tag.value, str) else tag.name
        names.append(escape_surrogates(str(tag)))
    return list(dict.fromkeys(names))


def build_descriptor(rule: Rule) -> dict[str, Any]:
    """Return `rule` as a SARIF descriptor, with all three descriptions, which GitHub requires."""
    from diagnostics.sarif import messages, uris

    title = rule.name.replace("-", " ").replace("_", " ").strip() or rule.id
    short_description = rule.short_description or f"{title[0].upper()}{title[1:]}."
    full_description = rule.full_description or short_description
    descriptor: dict[str, Any] = {
        "id": rule.id,
        "name": rule.name,
        "shortDescription": messages.build_description(short_description),
        "fullDescription": messages.build_description(
            full_description, rule.full_description_markdown
        ),
        "help": messages.build_description(full_description, rule.full_description_markdown),
        "messageStrings": {"default": messages.convert_template(rule.message_default_template)},
        "defaultConfiguration": {"level": rule.level.name.lower()},
    }
    if rule.name in ("", rule.id):  # SARIF 3.49.7: a name differs from the id.
        del descriptor["name"]
    if help_uri := uris.to_absolute_uri(rule.help_uri or ""):
        descriptor["helpUri"] = help_uri
    if rule.tags:
        descriptor["properties"] = {"tags": get_tag_names(rule.tags)}
    return descriptor
