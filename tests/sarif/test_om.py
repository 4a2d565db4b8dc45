import copy
import pickle

import pytest
import sarif_om

from diagnostics.sarif.om import from_model, to_model
from tests.support.sample_logs import create_indexed_log, create_log, create_result, create_run


@pytest.mark.parametrize(
    "data",
    [
        create_indexed_log(),
        {"version": "2.1.0", "runs": None},
        create_log(
            create_run(
                create_result(
                    level="warning", kind="fail", ruleIndex=-1, rank=-1.0, custom={"a": 1}
                )
            )
        ),
        create_log(
            create_run(create_result(suppressions=[{"kind": "external", "status": "rejected"}]))
        ),
        create_log(
            create_run(rules=[{"id": "R1", "defaultConfiguration": {"rank": 5}}], language="en-US")
        ),
    ],
)
def test_model_round_trip_is_lossless(data):
    model = to_model(copy.deepcopy(data))
    assert from_model(model) == data
    assert from_model(pickle.loads(pickle.dumps(model))) == data
    assert from_model(copy.deepcopy(model)) == data


def test_nested_objects_have_their_sarif_om_classes():
    model = to_model(create_indexed_log())
    assert isinstance(
        model.runs[0].results[0].locations[0].physical_location.region, sarif_om.Region
    )
    assert isinstance(model.runs[0].original_uri_base_ids["SRC"], sarif_om.ArtifactLocation)


def test_property_bag_keys_become_attributes_unchanged():
    bag = to_model(create_indexed_log()).runs[0].results[0].properties
    assert (bag.tags, bag.nested) == (["t"], {"snake_case": None})
    assert vars(bag)["security-severity"] == "9.1"


def test_model_edits_are_written_including_an_explicit_default_level():
    model = to_model(create_result(ruleIndex=3, properties={"old": 1}), "result")
    assert model.level is None
    model.level, model.rule_index, model.locations, model.properties.new = "warning", -1, None, 2
    del model.properties.old
    assert from_model(model) == {
        "ruleId": "R1",
        "level": "warning",
        "message": {"text": "Bad."},
        "properties": {"new": 2},
    }


def test_constructed_model_omits_invalid_defaults():
    model = sarif_om.Result(
        message={"text": "Fine."},
        kind="pass",
        graph_traversals=(sarif_om.GraphTraversal(run_graph_index=0),),
    )
    assert from_model(model) == {
        "message": {"text": "Fine."},
        "kind": "pass",
        "graphTraversals": [{"runGraphIndex": 0}],
    }
