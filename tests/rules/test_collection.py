import dataclasses
import pickle

import pytest

from diagnostics import Rule, RuleCollection
from tests.support.catalogues import RULES

UNSUPPORTED, SLOW = RULES


class ClassRules(RuleCollection):
    unsupported_op = UNSUPPORTED
    slow_op = also_slow = SLOW


@dataclasses.dataclass
class DataclassRules(RuleCollection):
    unsupported_op: Rule = dataclasses.field(default=UNSUPPORTED, init=False)
    slow_op: Rule = dataclasses.field(default_factory=lambda: SLOW)


def create_collection(*rules):
    return RuleCollection.custom_collection_from_list("Ours", rules)


@pytest.mark.parametrize(
    "rules", [ClassRules(), DataclassRules(), create_collection(*RULES)], ids=repr
)
def test_rule_lookup_by_attribute_id_or_name(rules):
    assert (list(rules), len(rules)) == (RULES, 2)
    assert rules.slow_op is rules["EX002"] is rules["slow-op"] is SLOW
    assert all(key in rules for key in (SLOW, "EX002", "slow-op"))
    assert Rule("EX002", "other", "Other.") not in rules
    with pytest.raises(KeyError, match="'EX003'"):
        rules["EX003"]


def test_dynamically_created_collection_is_picklable():
    copy = pickle.loads(pickle.dumps(create_collection(*RULES)))
    assert (copy.slow_op, repr(copy)) == (SLOW, "<Ours: EX001, EX002>")


def test_duplicate_id_is_rejected():
    duplicate = Rule("EX002", "copy", "Copy.")
    with pytest.raises(ValueError, match=r"'EX002'.*'copy'"):
        create_collection(SLOW, duplicate)
    with pytest.raises(ValueError, match=r"'EX002'.*'copy'"):
        type("Child", (ClassRules,), {"copy": duplicate})


@pytest.mark.parametrize(
    ("name", "attribute"), [("import", "import_"), ("load", "load_"), ("3d.op", "rule_3d_op")]
)
def test_reserved_or_invalid_name_maps_to_a_valid_attribute(name, attribute):
    rule = Rule("EX003", name, "Odd.")
    assert getattr(create_collection(rule), attribute) is rule


def test_conflicting_attribute_names_are_rejected():
    with pytest.raises(ValueError, match=r"'EX002'.*'EX003'.*'slow_op'"):
        create_collection(SLOW, Rule("EX003", "slow_op", "Odd."))
