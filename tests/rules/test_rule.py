import attrs
import pytest

from diagnostics import Diagnostic, Level, Rule, Tag
from diagnostics.rules.rule import build_descriptor
from tests.support.catalogues import RULES

UNSUPPORTED, SLOW = RULES


def test_format_returns_the_arguments_of_a_diagnostic():
    diagnostic = Diagnostic(*SLOW.format(Level.NOTE, op="Gelu"))
    assert (diagnostic.rule, diagnostic.level) == (SLOW, Level.NOTE)
    assert diagnostic.message == "Gelu is slow."


def test_descriptor_round_trip_numbers_the_template_fields():
    numbered = attrs.evolve(UNSUPPORTED, message_default_template="No lowering for {0}.")
    assert Rule.from_sarif(**build_descriptor(UNSUPPORTED)) == numbered
    assert UNSUPPORTED.sarif().default_configuration.level == "error"


def test_tags_are_written_as_unique_strings():
    area = Tag("Area", {"SPEED": "speed", "SHAPES": 2})
    rule = Rule("EX003", "odd", "Odd.", tags=[area.SPEED, "speed", area.SHAPES])
    assert build_descriptor(rule)["properties"] == {"tags": ["speed", "SHAPES"]}


def test_constructor_rejects_invalid_arguments():
    with pytest.raises(ValueError, match=r"'odd'.*\bid\b"):
        Rule(" ", "odd", "Odd.")
    with pytest.raises(TypeError, match=r"message_default_template.*NoneType"):
        Rule("EX003", "odd", None)
    with pytest.raises(ValueError, match=r"level.*'fatal'"):
        Rule("EX003", "odd", "Odd.", level="fatal")
