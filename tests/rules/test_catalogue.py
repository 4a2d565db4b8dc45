import gzip
import json
import pickle
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from diagnostics import DiagnosticContext, Level, Rule, RuleCollection, sarif
from diagnostics.sarif.io import DEPTH_LIMIT_MESSAGE
from diagnostics.sarif.schema import load_schema
from tests.support.catalogues import RULES, TEXTS, TOML, create_alias_bomb

SCHEMA = load_schema("catalogue.schema.json")
PARSERS = {"toml": tomllib.loads, "yaml": yaml.safe_load, "json": json.loads}
MINIMAL_RULE = '[[rules]]\nid = "EX001"\nmessage = "Odd."\n'


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_catalogue(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return RuleCollection.load(name)


def get_load_error(name, content):
    """Return the message of the load error, which must be a single line and survive pickling."""
    with pytest.raises(ValueError, match=f"^{name}: ") as caught:
        load_catalogue(name, content)
    assert "\n" not in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    return str(caught.value)


def matches_schema(document):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(document)


@pytest.mark.parametrize("notation", TEXTS)
def test_each_notation_loads_the_same_rules_and_matches_the_schema(notation):
    rules = load_catalogue(f"rules.{notation}", TEXTS[notation])
    assert list(rules) == RULES
    assert rules.unsupported_op is rules["EX001"]
    assert matches_schema(PARSERS[notation](TEXTS[notation]))


@pytest.mark.parametrize("notation", TEXTS)
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: gzip.compress(text.encode(), mtime=0),
    ],
    ids=["bom", "powershell", "utf-16-with-no-bom", "cr", "gzip"],
)
def test_catalogue_loads_with_any_encoding_and_file_name(notation, encode):
    for name in f"RULES.{notation.upper()}", f"rules.{notation}.gz", "rules.txt":
        assert list(load_catalogue(name, encode(TEXTS[notation]))) == RULES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.toml", '[[rule]]\nid = "E1"\nname = "odd"\nmessage = "Odd."'),
        ("r.toml", '[rule]\nid = "E1"\nname = "odd"\ntemplate = "Odd."'),
        ("r.toml", 'title = "Ours"\nrules = [{id = "E1", name = "odd", message.text = "Odd."}]'),
        ("r.toml", '[rules.E1]\nname = "odd"\nmessage_strings.default.text = "Odd."'),
        ("r.toml", '[rules.odd]\nid = "E1"\nmessage_default_template = "Odd."'),
        ("r.toml", '[E1]\nname = "odd"\nmessage = "Odd."\nseverity = "warning"'),
        ("r.yaml", "rules:\n- {id: E1, name: odd, message: Odd.}"),
        ("r.yaml", "E1:\n  name: odd\n  message: >\n    Odd.\n"),
        ("r.yaml", "id: E1\nname: odd\nmessage: Odd."),
        (
            "r.yaml",
            "base: &b {name: x, tags: []}\nrules: [{<<: *b, id: E1, name: odd, message: Odd.}]",
        ),
    ],
)
def test_alternative_layouts_load_and_match_the_schema(name, text):
    assert list(load_catalogue(name, text)) == [Rule("E1", "odd", "Odd.")]
    assert matches_schema(PARSERS[name[2:]](text))


def test_keys_and_levels_are_case_insensitive():
    text = '[[Rules]]\nID = "E1"\nMessage = "Odd."\nLevel = "ERROR"\nhelp-uri = "https://e.org/1"'
    (rule,) = load_catalogue("r.toml", text)
    assert rule == Rule("E1", "E1", "Odd.", help_uri="https://e.org/1", level=Level.ERROR)


def test_rules_are_collected_from_all_key_spellings_and_yaml_documents():
    assert (
        len(load_catalogue("r.toml", MINIMAL_RULE + '[[rule]]\nid = "EX002"\nmessage = "Odd."'))
        == 2
    )
    assert (
        len(load_catalogue("r.yaml", "---\n{id: A, message: a}\n---\n- {id: B, message: b}\n---\n"))
        == 2
    )


def test_yaml_scalars_load_as_strings():
    (rule,) = load_catalogue(
        "r.yaml", "- {id: 0010, name: no, message: 1.10, tags: [on, 2024-13-01]}"
    )
    assert rule == Rule("0010", "no", "1.10", tags=("on", "2024-13-01"))


def test_reader_accepts_every_key_of_the_schema():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    entry = {"id": "E1", "message": "Odd."}
    for key in SCHEMA["$defs"]["entry"]["properties"]:
        assert len(load_catalogue("r.json", json.dumps([{key: None} | entry]))) == 1


@pytest.mark.parametrize(
    ("entry", "pattern"),
    [
        ({"message": None}, '"EX002".*"message"'),
        ({"message": " "}, '"EX002".*"message"'),
        ({"id": None}, r'\b2\b.*"id"'),
        ({"id": 7}, r"\b2\b.*\bid\b.*\b7\b"),
        ({"levle": "error"}, "'levle'.*level"),
        ({"owner": "me"}, "'owner'.*properties"),
        ({"level": "fatal"}, "'fatal'"),
        ({"defaultConfiguration": {"lvl": "error"}}, "'default_configuration.lvl'"),
        ({"defaultConfiguration": "error"}, "default_configuration.level"),
        ({"message": {"op": None}}, "'message.op'"),
        ({"tags": [1]}, r"tags.*\b1\b"),
        ({"message": None, "messageStrings": {"a": "A.", "b": "B."}}, "message_strings.*default"),
    ],
)
def test_invalid_rule_is_rejected_by_the_reader_and_the_schema(entry, pattern):
    second = {"id": "EX002", "message": "Odd."} | entry
    document = [{"id": "EX001", "message": "Odd."}, second]
    assert re.search(pattern, get_load_error("r.json", json.dumps(document)))
    assert not matches_schema(document)


@pytest.mark.parametrize(
    ("lines", "pattern"),
    [
        ('id = "EX002"', '"EX002".*message = '),
        ('id = "EX001"\nmessage = "x"', r'"EX001".*\bid\b.*\b1\b'),
        ('id = "B"\nname = "EX001"\nmessage = "x"', '"B".*name.*EX001'),
        ('id = "B"\nmessage = "{op"', "\"B\".*'}'"),
        ('id = "B"\nmessage = "{a b}"', "'a b'"),
        ('id = "B"\nmessage = "{op!x}"', "!x"),
        ('id = "B"\nmessage = "{} {0}"', '"B".*{}'),
        ('id = "B"\nmessage = "x"\ntemplate = "y"', "message.*template"),
        ('id = "B"\nmessage = "x"\nMessage = "y"', "'message'"),
        ('id = "B"\nmessage = "x"\nhelp_uri = "docs/B.md"', "help_uri.*'docs/B.md'"),
        ('id = "B\\n"\nname = "a\\u001b"\nmessage = "x"', r"U\+00(0A|1B)"),
        ('[[rulez]]\nid = "B"', "'rulez'"),
        ("id = EX002", r"TOML.*\b5\b.*\b6\b"),
    ],
)
def test_reader_rejects_errors_that_the_schema_cannot_express(lines, pattern):
    assert re.search(pattern, get_load_error("r.toml", f"{MINIMAL_RULE}[[rules]]\n{lines}"))


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("r.toml", "", r"\[\[rules]]"),
        ("r.yaml", "# Later.\n", "- id: "),
        ("r.toml", TOML[:-9], "TOML"),
        ("r.toml", 'level = "error"\n' + MINIMAL_RULE, "'level'"),
        ("r.toml", '[project]\nname = "x"', "'project'"),
        ("r.toml", TOML.encode("latin-1"), r"\b8\b.*UTF-8"),
        ("r.toml", gzip.compress(TOML.encode(), mtime=0)[:-9], "gzip"),
        ("r.toml", MINIMAL_RULE.replace("= ", "=\xa0"), r"TOML.*\b2\b.*\b5\b.*\b2\b"),
        ("r.yaml", "Just words.", "'Just words.'"),
        ("r.yaml", "- id: A\n  message: {op} is odd", r"\b2\b.*\b17\b"),
        ("r.yaml", "- id: A\n  message: a\n  id: B", r"\b3\b.*'id'"),
        ("r.yaml", "- id: A\x00", "YAML"),
        ("r.yaml", "- !!python/object/apply:os.mkdir [made]", "'!!python"),
        ("r.yaml", "&loop [*loop]", r"'\*loop'"),
        ("r.yaml", create_alias_bomb("[{}, {}, {}]"), "16 MiB"),
        ("r.yaml", create_alias_bomb("{{<<: [{}, {}, {}]}}"), "16 MiB"),
        (
            "r.yaml",
            "".join(f"- &a{n + 1} [{f'*a{n}' * bool(n)}]\n" for n in range(200)),
            DEPTH_LIMIT_MESSAGE,
        ),
        ("r.yaml", "[" * 100_000, DEPTH_LIMIT_MESSAGE),
        ("r.toml", "a = " + "[" * 100_000, DEPTH_LIMIT_MESSAGE),
        ("r.toml", "a = " + "[" * 129 + "]" * 129, DEPTH_LIMIT_MESSAGE),
        ("r.toml", "a." * 100_000 + "a = 1", DEPTH_LIMIT_MESSAGE),
        ("r.toml", "a = " + "9" * 5000, "TOML"),
        ("r.json", '{"version": "2.1.0", "runs": []}', "SARIF"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_invalid_file_raises_a_single_line_error(name, content, pattern):
    assert re.search(pattern, get_load_error(name, content))
    assert not Path("made").exists()


def test_directory_loads_as_one_catalogue():
    Path("rules").mkdir()
    with pytest.raises(ValueError, match=r"^rules: .*\.toml"):
        RuleCollection.load("rules")
    Path("rules/a.toml").write_text(MINIMAL_RULE)
    Path("rules/b.yml").write_text("- {id: EX002, message: Odd.}")
    Path("rules/README.md").write_text("Ours.")
    assert [rule.id for rule in RuleCollection.load(Path("rules"))] == ["EX001", "EX002"]
    Path("rules/c.yml").write_text("- {id: EX002, message: Odd.}")
    with pytest.raises(ValueError, match=r"c\.yml: .*EX002.*rules.b\.yml"):
        RuleCollection.load("rules")


_KEYS = st.sampled_from([*SCHEMA["$defs"]["entry"]["properties"], "text", "default", "rules"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.just("error"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=4,
)


def _assert_valid_log_or_load_error(name, content):
    try:
        rules = load_catalogue(name, content)
    except ValueError:
        get_load_error(name, content)
        return
    context = DiagnosticContext("tool", "1.0")
    for rule in rules:
        context.report(rule)
    assert sarif.validate(json.loads(context.to_json())) == []


@given(st.dictionaries(_KEYS, _VALUES, max_size=2), st.sampled_from(["json", "yaml"]))
def test_arbitrary_entry_produces_a_valid_log_or_a_load_error(entry, notation):
    document = [{"id": "E1", "message": "Odd."} | entry]
    _assert_valid_log_or_load_error(f"r.{notation}", json.dumps(document))


@given(st.sampled_from(list(TEXTS)), st.integers(0, 700), st.integers(0, 30), st.binary(max_size=3))
def test_corrupted_file_produces_a_valid_log_or_a_load_error(notation, start, length, patch):
    data = TEXTS[notation].encode()
    _assert_valid_log_or_load_error(f"r.{notation}", data[:start] + patch + data[start + length :])


def test_importing_the_library_imports_no_parser():
    code = "import diagnostics, sys; print({'yaml', 'tomllib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
