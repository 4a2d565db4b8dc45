"""The full text of the messages of `diagnostics.rules`. No other test matches their wording."""

import json
from pathlib import Path

import pytest

from diagnostics import Rule, RuleCollection
from tests.support.catalogues import RULES, create_alias_bomb

FIRST_RULE = '[[rules]]\nid = "EX001"\nmessage = "Odd."\n'


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_load_error(name, content):
    Path(name).write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=name) as caught:
        RuleCollection.load(name)
    return str(caught.value)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"message": None}, 'r.json: rule "EX002" has no message (add "message": "…")'),
        ({"id": None}, 'r.json: rule 2 has no id (add "id": "EX001")'),
        (
            {"id": 7},
            "r.json: rule 2 has an invalid id: expected a string, got 7 (put it in quotes)",
        ),
        (
            {"levle": "error"},
            "r.json: rule \"EX002\" has the unknown key 'levle' (did you mean level?)",
        ),
        (
            {"owner": "me"},
            "r.json: rule \"EX002\" has the unknown key 'owner' (put custom keys under properties)",
        ),
        (
            {"level": "fatal"},
            'r.json: rule "EX002" has an invalid level: expected error, warning, note or none,'
            " got 'fatal'",
        ),
        (
            {"defaultConfiguration": "error"},
            'r.json: rule "EX002" has an invalid default_configuration: expected a table, got'
            " 'error' (set default_configuration.level)",
        ),
        (
            {"message": {"op": None}},
            "r.json: rule \"EX002\" has the unknown key 'message.op' (put text that starts with"
            " a brace in quotes)",
        ),
        (
            {"message": None, "messageStrings": {"a": "A.", "b": "B."}},
            'r.json: rule "EX002" has several message_strings and no default (name one of them'
            " default)",
        ),
        (
            {"id": "EX001"},
            "r.json: rule \"EX001\" has a duplicate id: 'EX001' is already used by rule 1",
        ),
        (
            {"name": "EX001"},
            "r.json: rule \"EX002\" has a duplicate name: 'EX001' is already used by rule 1",
        ),
        (
            {"message": "{op"},
            "r.json: rule \"EX002\" has an invalid message template: expected '}' before end of"
            " string (write {name} for a field, and {{ or }} for a brace)",
        ),
        (
            {"message": "{a b}"},
            "r.json: rule \"EX002\" has an invalid message template: 'a b' is not a valid field"
            " name (write {name} for a field, and {{ or }} for a brace)",
        ),
        (
            {"message": "{op!x}"},
            'r.json: rule "EX002" has an invalid message template: !x is not a valid conversion'
            " (write {name} for a field, and {{ or }} for a brace)",
        ),
        (
            {"message": "{} {0}"},
            'r.json: rule "EX002" has an invalid message template: it mixes {} with numbered fields'
            " (write {name} for a field, and {{ or }} for a brace)",
        ),
        ({"template": "y"}, 'r.json: rule "EX002" has both message and template (keep one)'),
        (
            {"Message": "y"},
            "r.json: rule \"EX002\" has the key 'message' in two spellings (keep one)",
        ),
        (
            {"help_uri": "docs/B.md"},
            'r.json: rule "EX002" has an invalid help_uri: expected an absolute URL, got'
            " 'docs/B.md'",
        ),
        (
            {"name": "a\x1b"},
            'r.json: rule "EX002" has U+001B (a line break or control character) in its id or'
            " name (remove it)",
        ),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
def test_invalid_rule_in_a_catalogue(entry, expected):
    document = [{"id": "EX001", "message": "Odd."}, {"id": "EX002", "message": "Odd."} | entry]
    assert get_load_error("r.json", json.dumps(document)) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "r.toml",
            "",
            "r.toml: the file is empty (start each rule with [[rules]])",
        ),
        (
            "r.yaml",
            "# Later.\n",
            "r.yaml: the file defines no rules (start each rule with '- id: EX001')",
        ),
        ("r.toml", "id = EX002", "r.toml: invalid TOML: invalid value (at line 1, column 6)"),
        (
            "r.toml",
            'level = "error"\n' + FIRST_RULE,
            "r.toml: the key 'level' is outside any rule list (start each rule with [[rules]])",
        ),
        (
            "r.toml",
            '[project]\nname = "x"',
            "r.toml: 'project' is not a rule with a message (start each rule with [[rules]])",
        ),
        (
            "r.toml",
            FIRST_RULE.replace("= ", "=\xa0"),
            "r.toml: invalid TOML: invalid value"
            " (at line 2, column 5); line 2 contains a no-break space (U+00A0)",
        ),
        (
            "r.yaml",
            "Just words.",
            "r.yaml: expected a list of rules, got 'Just words.'"
            " (start each rule with '- id: EX001')",
        ),
        (
            "r.yaml",
            "- id: A\n  message: {op} is odd",
            "r.yaml: invalid YAML: did not find expected key at line 2, column 17"
            " (check the indentation, and quote text that starts with a brace or contains ': ')",
        ),
        (
            "r.yaml",
            "- id: A\n  message: a\n  id: B",
            "r.yaml: line 3: duplicate key 'id' (remove one, or start a new rule with '- ')",
        ),
        (
            "r.yaml",
            "- !!python/name:len x",
            "r.yaml: line 1: unsupported YAML tag '!!python/name:len' (remove it)",
        ),
        ("r.yaml", "&loop [*loop]", "r.yaml: line 1: the alias '*loop' is undefined or recursive"),
        (
            "r.yaml",
            create_alias_bomb("[{}, {}, {}]"),
            "r.yaml: line 13: alias expansion exceeds the limit of 16 MiB",
        ),
        (
            "r.json",
            '{"version": "2.1.0", "runs": []}',
            "r.json: expected a catalogue, got a SARIF log (use `diagnostics show`)",
        ),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_invalid_catalogue_file(name, content, expected):
    assert get_load_error(name, content) == expected


def test_directory_without_a_catalogue():
    Path("rules").mkdir()
    with pytest.raises(ValueError, match="rules") as caught:
        RuleCollection.load("rules")
    assert (
        str(caught.value)
        == "rules: the directory contains no catalogue files (.toml, .yaml, .yml, .json)"
    )


@pytest.mark.parametrize(
    ("arguments", "error_type", "expected"),
    [
        ({"id": " "}, ValueError, "rule 'odd' has an empty id (expected an id such as 'EX001')"),
        (
            {"message_default_template": None},
            TypeError,
            "rule 'EX003': message_default_template must be a string, got NoneType",
        ),
        (
            {"level": "fatal"},
            ValueError,
            "Rule(level=...): expected Level.NONE, NOTE, WARNING or ERROR, got 'fatal'",
        ),
        (
            {"message_default_template": "At {level}."},
            ValueError,
            "rule 'EX003': the template field {level} conflicts with the level= parameter of"
            " report() (rename the field)",
        ),
    ],
    ids=["id", "template-type", "level", "reserved-field"],
)
def test_invalid_rule_argument(arguments, error_type, expected):
    defaults = {"id": "EX003", "name": "odd", "message_default_template": "Odd."}
    with pytest.raises(error_type) as caught:
        Rule(**defaults | arguments)
    assert str(caught.value) == expected


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (
            Rule("EX002", "other", "Other."),
            "Ours: duplicate id 'EX002' on the rules 'slow-op' and 'other' (ids must be unique)",
        ),
        (
            Rule("EX003", "slow_op", "Odd."),
            "Ours: the rules 'EX002' and 'EX003' would both be the attribute 'slow_op' (rename"
            " one)",
        ),
    ],
    ids=["id", "attribute"],
)
def test_conflict_in_a_collection(rule, expected):
    with pytest.raises(ValueError) as caught:  # noqa: PT011 (the full text is compared)
        RuleCollection.custom_collection_from_list("Ours", [*RULES, rule])
    assert str(caught.value) == expected


def test_unknown_rule_in_a_collection():
    with pytest.raises(KeyError) as caught:
        RuleCollection.custom_collection_from_list("Ours", RULES)["EX003"]
    assert caught.value.args[0] == "Ours has no rule with the id or name 'EX003'"
