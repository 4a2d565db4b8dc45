"""GCC's `-W` flags, which enable, disable or promote warnings, and never affect errors."""

from collections import Counter
from collections.abc import Iterable

from diagnostics.core.text import matches_any_pattern
from diagnostics.rules.rule import Level, Rule, get_qualified_name, get_tag_names

_PREFIXES = ("error=", "no-error=", "no-", "")


class WarningFlags:
    """The settings that `flags` specify. A rule's key is its id, qualified if it is not unique."""

    def __init__(self, flags: Iterable[str], rules: Iterable[Rule]) -> None:
        self._rules = list({get_qualified_name(rule): rule for rule in rules}.values())
        self._id_counts = Counter(rule.id for rule in self._rules)
        self.warnings_as_errors = False
        self.levels: dict[str, Level | None] = {}
        self.exempt_keys: set[str] = set()
        self.rules_by_key: dict[str, Rule] = {}
        for flag in flags:
            self._apply_flag(flag)

    def _apply_flag(self, flag: str) -> None:
        if flag in ("error", "no-error"):
            self.warnings_as_errors, self.exempt_keys = flag == "error", set()
            return
        # A rule's name may itself start with "no-".
        prefix = "" if self._is_rule_name(flag) else next(filter(flag.startswith, _PREFIXES))
        for rule in self._find_rules(flag.removeprefix(prefix), prefix):
            if rule.level is not Level.ERROR:
                self._apply_to_rule(rule, prefix)

    def _apply_to_rule(self, rule: Rule, prefix: str) -> None:
        key = rule.id if self._id_counts[rule.id] == 1 else get_qualified_name(rule)
        self.rules_by_key[key] = rule
        level = self.levels.get(key, rule.level)
        if prefix == "error=":
            self.levels[key] = Level.ERROR
        elif prefix == "no-error=":
            self.exempt_keys.add(key)
            if level is Level.ERROR:
                self.levels[key] = Level.NOTE if rule.level is Level.NOTE else Level.WARNING
        elif prefix == "no-":
            self.levels[key] = None
        elif rule.level is Level.NONE and level in (None, Level.NONE):
            self.levels[key] = Level.WARNING
        elif level is None:
            del self.levels[key]

    def _is_rule_name(self, name: str) -> bool:
        return any(name in _get_rule_names(rule) for rule in self._rules)

    def _find_rules(self, name: str, prefix: str) -> list[Rule]:
        """Return the rules that `name` matches. Raises `ValueError`, with a suggestion, if none."""
        if name == "all" and not self._is_rule_name(name):
            return self._rules
        if matching_rules := [
            rule for rule in self._rules if matches_any_pattern((name,), *_get_rule_names(rule))
        ]:
            return matching_rules
        import difflib

        suggestions = {
            rule_name.lower(): prefix + rule_name
            for rule in self._rules
            for rule_name in _get_rule_names(rule)
        }
        suggestions |= {} if prefix.endswith("=") else {"error": f"{prefix}error"}
        close_matches = difflib.get_close_matches(name.lower(), suggestions, n=1, cutoff=0.5)
        hint = (
            f"did you mean {suggestions[close_matches[0]]!r}?"
            if close_matches
            else "expected a rule's id, name or tag"
        )
        flag = prefix + name
        raise ValueError(f"unknown warning flag {flag!r}: no rule matches {name!r} ({hint})")


def _get_rule_names(rule: Rule) -> list[str]:
    return [rule.name, rule.id, *get_tag_names(rule.tags)]
