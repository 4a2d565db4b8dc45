"""`RuleCollection`, which exposes a set of rules as attributes."""

import keyword
import os
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, override

from diagnostics.rules.rule import Rule


class RuleCollection:
    """Subclass this with `Rule` attributes, as a dataclass or not. No two may share an id.

    >>> class Rules(RuleCollection):
    ...     unsupported_op = Rule("EX001", "unsupported-op", "No lowering for {op}.")
    >>> rules = Rules()
    >>> rules["EX001"] is rules["unsupported-op"] is rules.unsupported_op
    True
    >>> [rule.id for rule in rules]
    ['EX001']
    """

    @override
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _require_unique_ids(cls.__name__, _filter_rules(_get_class_attributes(cls).values()))

    @override
    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(rule.id for rule in self) or 'no rules'}>"

    def __iter__(self) -> Iterator[Rule]:
        names = _get_class_attributes(type(self)) | vars(self)
        return iter(_filter_rules(getattr(self, name, None) for name in names))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, rule: object) -> bool:
        """Return whether the collection contains `rule`: a `Rule`, an id or a name."""
        if isinstance(rule, Rule):
            return any((member.id, member.name) == (rule.id, rule.name) for member in self)
        return any(rule in (member.id, member.name) for member in self)

    def __getitem__(self, id_or_name: str) -> Rule:
        by_key = {rule.name: rule for rule in self} | {rule.id: rule for rule in self}
        if id_or_name not in by_key:
            raise KeyError(f"{type(self).__name__} has no rule with the id or name {id_or_name!r}")
        return by_key[id_or_name]

    if TYPE_CHECKING:  # Covers the attributes of a collection created at run time.

        def __getattr__(self, name: str) -> Rule: ...

    @classmethod
    def custom_collection_from_list(cls, name: str, rules: Iterable[Rule]) -> Self:
        """Create a collection of `rules`. The rule `a-rule` becomes the attribute `a_rule`."""
        rules = list(rules)
        for rule in rules:
            if not isinstance(rule, Rule):
                raise TypeError(f"{name}: expected a Rule, got {type(rule).__name__}")

        def reduce(self: Self) -> tuple[Any, ...]:  # Pickle cannot find this class by its name.
            return cls.custom_collection_from_list, (name, rules), vars(self)

        members = {**map_attribute_names(name, rules), "__reduce__": reduce}
        collection: Self = type(name, (cls,), members)()
        return collection

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load the rules of a TOML, YAML or JSON catalogue, or of a directory of catalogues.

        Raises `ValueError`, which names the file, the rule and the cause, or `OSError`.

        >>> with open("rules.yaml", "w") as file:
        ...     print("- {id: EX001, name: unsupported-op, message: 'No {op}.'}", file=file)
        >>> RuleCollection.load("rules.yaml").unsupported_op.format_message(op="Gelu")
        'No Gelu.'
        """
        from diagnostics.rules.catalogue import read_catalogues  # Imports PyYAML, which is slow.

        name = os.fsdecode(path)
        # Name the collection after the file, so that its errors name the file too.
        return cls.custom_collection_from_list(
            name.encode(errors="replace").decode(), read_catalogues([name])
        )


def map_attribute_names(collection_name: str, rules: list[Rule]) -> dict[str, Rule]:
    """Return `rules` by attribute name. Raise `ValueError` for a duplicate id or attribute."""
    _require_unique_ids(collection_name, rules)
    attributes: dict[str, Rule] = {}
    for rule in rules:
        attribute = _derive_attribute_name(rule)
        if (existing := attributes.setdefault(attribute, rule)) is not rule:
            raise ValueError(
                f"{collection_name}: the rules {existing.id!r} and {rule.id!r} would both be the "
                f"attribute {attribute!r} (rename one)"
            )
    return attributes


def _get_class_attributes(cls: type) -> dict[str, object]:
    # Until `@dataclass` has run, a rule may still be the default of a `dataclasses.field`.
    return {
        name: getattr(value, "default", value)
        for base in reversed(cls.__mro__)
        for name, value in vars(base).items()
        if not name.startswith("__")
    }


def _filter_rules(values: Iterable[object]) -> list[Rule]:
    """Return the `Rule` objects in `values`. A rule that two attributes alias appears once."""
    return list({id(value): value for value in values if isinstance(value, Rule)}.values())


def _require_unique_ids(collection_name: str, rules: Iterable[Rule]) -> None:
    names_by_id: dict[str, str] = {}
    for rule in rules:
        if rule.id in names_by_id:
            raise ValueError(
                f"{collection_name}: duplicate id {rule.id!r} on the rules "
                f"{names_by_id[rule.id]!r} and {rule.name!r} (ids must be unique)"
            )
        names_by_id[rule.id] = rule.name


def _derive_attribute_name(rule: Rule) -> str:
    """Convert the name of `rule` to an identifier that is neither a keyword nor a method's name."""
    name = re.sub(r"\W", "_", rule.name or rule.id)
    if name[0].isdigit() or name.startswith("__"):
        name = f"rule_{name}"
    return f"{name}_" if keyword.iskeyword(name) or hasattr(RuleCollection, name) else name
