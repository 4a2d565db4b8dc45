"""The options of a context, and the verbosity that is derived from them."""

__lazy_modules__ = ["diagnostics.rules.collection"]

import logging
import os
from collections.abc import Container, Iterable, Mapping
from typing import Any, Self

import attrs

from diagnostics.core.text import matches_any_pattern
from diagnostics.rules.collection import RuleCollection
from diagnostics.rules.rule import Level, Rule, coerce_level, get_qualified_name

DISABLED_LEVEL = 2**30 - 1  # Above every level, and still a small integer to CPython.


def _create_type_validator(expected: str, *types: Any) -> Any:
    """Return an attrs validator that requires one of `types`, which `expected` describes."""

    def validate_type(options: object, field: attrs.Attribute[Any], value: object) -> None:
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise TypeError(f"DiagnosticOptions: {field.name} must be {expected}, not {value!r}")

    return validate_type


def _check_rule_levels(options: object, field: object, rule_levels: object) -> None:
    if not isinstance(rule_levels, Mapping):
        raise TypeError(f"DiagnosticOptions: rule_levels must be a mapping, not {rule_levels!r}")
    for key, level in rule_levels.items():
        if not isinstance(key, str):
            raise TypeError(
                f"DiagnosticOptions: a key of rule_levels must be a rule's id or name, not {key!r}"
            )
        if level is not None and level not in tuple(Level):
            raise ValueError(
                f"DiagnosticOptions: rule_levels[{key!r}] must be a Level, "
                f"or None to disable the rule, not {level!r}"
            )


def _check_exception_rules(options: object, field: object, rules: object) -> None:
    if not isinstance(rules, Mapping):
        raise TypeError(f"DiagnosticOptions: exception_rules must be a mapping, not {rules!r}")
    for cls, rule in rules.items():
        if not (isinstance(cls, type) and issubclass(cls, Exception) and isinstance(rule, Rule)):
            raise TypeError(
                "DiagnosticOptions: exception_rules must map exception classes to rules, "
                f"not {cls!r} to {rule!r}"
            )


def _check_tolerance(options: object, field: attrs.Attribute[Any], value: Any) -> None:
    _create_type_validator("a number", int, float, type(None))(options, field, value)
    if value is not None and not value >= 0:
        raise ValueError(f"DiagnosticOptions: {field.name} must be 0 or more, not {value!r}")


_LOGGING_LEVEL_DESCRIPTION = "an integer such as logging.DEBUG"


@attrs.define
class DiagnosticOptions:
    """The verbosity of a context and the levels of its rules. It may be modified at any time.

    >>> options = DiagnosticOptions(logging.DEBUG, rule_levels={"EX001": None})
    >>> options.warnings_as_errors = True

    Attributes:
        verbosity_level: Log messages below this level are dropped. Read at each `with context`.
        warnings_as_errors: Log each warning as an error.
        rule_levels: Maps a rule's id or name to a `Level`, or to None to disable the rule.
        failure_verbosity_level: A pass buffers its last 1,000 dropped log messages from this
            level up, and formats them only if it fails.
        source_root: Paths in the log are relative to this. The default is the working directory.
        rtol: Relative tolerance for the floating-point `outputs` of a pass. The default depends
            on the dtype. Integers and text must always be equal.
        atol: Absolute tolerance, which is added to the relative one.
        reproducers: Save the input of a failing pass in a directory beside the log.
        exempt_rules: The ids or names of rules to which `warnings_as_errors` does not apply.
        exception_rules: Maps an exception class, with its subclasses, to a rule. Such an exception
            is reported under that rule with its own message, and with a traceback only at DEBUG.
    """

    verbosity_level: int = attrs.field(
        default=logging.INFO, validator=_create_type_validator(_LOGGING_LEVEL_DESCRIPTION, int)
    )
    warnings_as_errors: bool = attrs.field(
        default=False, validator=_create_type_validator("a bool", bool)
    )
    rule_levels: dict[str, Level | None] = attrs.field(
        factory=dict, kw_only=True, validator=_check_rule_levels
    )
    failure_verbosity_level: int | None = attrs.field(
        default=None,
        kw_only=True,
        validator=_create_type_validator(_LOGGING_LEVEL_DESCRIPTION, int, type(None)),
    )
    source_root: str | os.PathLike[str] | None = attrs.field(
        default=None,
        kw_only=True,
        validator=_create_type_validator("a path", str, os.PathLike, type(None)),
    )
    rtol: float | None = attrs.field(default=None, kw_only=True, validator=_check_tolerance)
    atol: float | None = attrs.field(default=None, kw_only=True, validator=_check_tolerance)
    reproducers: bool = attrs.field(
        default=False, kw_only=True, validator=_create_type_validator("a bool", bool)
    )
    exempt_rules: set[str] | frozenset[str] = attrs.field(
        default=frozenset(), kw_only=True, validator=_create_type_validator("a set", set, frozenset)
    )
    exception_rules: Mapping[type[BaseException], Rule] = attrs.field(
        factory=dict, kw_only=True, validator=_check_exception_rules
    )

    @classmethod
    def from_flags(cls, flags: Iterable[str], rules: Iterable[Rule] | type[RuleCollection]) -> Self:
        """Create options from GCC's `-W` flags, without the `-W`. A later flag takes precedence.

        The flags are `all`, `error`, `error=NAME`, `no-error=NAME`, `no-NAME` and `NAME`, where
        `NAME` is an id, a name, a tag or a glob. A flag that matches none of `rules` raises
        `ValueError`. Flags apply only to `rules`, which may be a `RuleCollection` subclass, and
        never lower or drop an error.

        >>> rules = [Rule("EX002", "slow-op", "A slow operator.")]
        >>> DiagnosticOptions.from_flags(["error", "no-slow-*"], rules).rule_levels
        {'EX002': None}
        """
        if isinstance(flags, str):
            raise TypeError(f"from_flags: flags must be a list such as [{flags!r}], not a string")
        from diagnostics.core.warning_flags import WarningFlags

        parsed = WarningFlags(flags, rules() if isinstance(rules, type) else rules)
        return cls(
            warnings_as_errors=parsed.warnings_as_errors,
            rule_levels=_FlagLevels(parsed.levels, parsed.rules_by_key),
            exempt_rules=frozenset(parsed.exempt_keys),
        )


# Each field's slot setter, which runs no validator, with the field's default or its factory.
_DEFAULT_SETTERS = [
    (
        vars(DiagnosticOptions)[field.name].__set__,
        field.default,
        getattr(field.default, "factory", None),
    )
    for field in attrs.fields(DiagnosticOptions)
]


def create_default_options() -> DiagnosticOptions:
    """Return `DiagnosticOptions()` without validating the defaults, which is most of its cost."""
    options = object.__new__(DiagnosticOptions)
    for set_field, default, factory in _DEFAULT_SETTERS:
        set_field(options, default if factory is None else factory())
    return options


def find_exception_rule(options: DiagnosticOptions, cls: type[BaseException]) -> Rule | None:
    """Return the rule in `options.exception_rules` for `cls` or its nearest base, or None."""
    rules = options.exception_rules
    return next((rules[base] for base in cls.__mro__ if base in rules), None)


class _FlagLevels(dict[str, Level | None]):
    """The `rule_levels` that `from_flags` creates. `rules_by_key` has the rule of each key."""

    def __init__(self, levels: Any = (), rules_by_key: Mapping[str, Rule] = {}) -> None:
        super().__init__(levels)
        self.rules_by_key = rules_by_key


def _get_flag_rules(options: DiagnosticOptions) -> Mapping[str, Rule]:
    """Return the rules that `-W` flags configured, by their key in `rule_levels`."""
    return options.rule_levels.rules_by_key if type(options.rule_levels) is _FlagLevels else {}


def get_configured_level(options: DiagnosticOptions, rule: Rule, level: Level) -> Level | None:
    """Return `level` after applying `options.rule_levels`, or None if `rule` is disabled."""
    if (key := _find_rule_key(rule, options.rule_levels, options)) is None:
        return level
    if level is Level.ERROR and key in _get_flag_rules(options):
        return level
    configured = options.rule_levels[key]
    return None if configured is None else coerce_level(configured, level)


def is_exempt(options: DiagnosticOptions, rule: Rule) -> bool:
    """Return whether `rule` is exempt from `warnings_as_errors`."""
    return _find_rule_key(rule, options.exempt_rules, options) is not None


def _find_rule_key(rule: Rule, keys: Container[str], options: DiagnosticOptions) -> str | None:
    """Return the id or the name of `rule` in `keys`, unless it was set for a different rule."""
    flag_rules = _get_flag_rules(options)
    for key in rule.id, rule.name, get_qualified_name(rule) if flag_rules else None:
        if key is not None and key in keys:
            target_rule = flag_rules.get(key, rule)
            if target_rule.id == rule.id and target_rule.name == rule.name:
                return key
    return None


class Verbosity:
    """The log levels of a scope. Passes and rules that match `log_patterns` are at DEBUG.

    The patterns come from `DIAGNOSTICS_LOG`.
    """

    __slots__ = ("failure_level", "level", "log_patterns", "options")

    def __init__(self, options: DiagnosticOptions, log_patterns: tuple[str, ...] = ()) -> None:
        self.options = options
        self.log_patterns = log_patterns
        self.level = options.verbosity_level
        self.failure_level = options.failure_verbosity_level
        if "*" in log_patterns:
            self.level, self.log_patterns = min(self.level, logging.DEBUG), ()

    def get_threshold(self, rule: Rule, level: Level) -> int:
        """Return the lowest level of message that a diagnostic of `rule` at `level` formats."""
        if self.options.rule_levels and get_configured_level(self.options, rule, level) is None:
            return DISABLED_LEVEL
        if self.log_patterns and matches_any_pattern(self.log_patterns, rule.id, rule.name):
            return min(self.level, logging.DEBUG)
        return self.level

    def derive_for_pass(self, name: str, rule: Rule) -> Verbosity:
        """Return the verbosity inside the pass `name`: DEBUG if a pattern matches it."""
        if not self.log_patterns or not matches_any_pattern(
            self.log_patterns, name, rule.id, rule.name
        ):
            return self
        derived = Verbosity(self.options)
        derived.level, derived.failure_level = min(self.level, logging.DEBUG), self.failure_level
        return derived


DEFAULT_VERBOSITY = Verbosity(DiagnosticOptions())
SILENT = Verbosity(DiagnosticOptions(DISABLED_LEVEL))
