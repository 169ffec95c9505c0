import json
from pathlib import Path

import jsonschema
import pytest

import archdsl
from archdsl.backends.graph_json import schema

SCHEMA = Path(__file__).parents[2] / "docs" / "graph.schema.json"


def test_the_published_schema_is_current(golden):
    golden(SCHEMA, json.dumps(schema(), indent=2) + "\n")


@pytest.mark.parametrize("name", ["resnet18", "unet", "capsnet_decoder"])
def test_json_is_the_whole_graph(name):
    net = archdsl.load(name)
    document = json.loads(net.to_json())
    jsonschema.validate(document, json.loads(SCHEMA.read_text()))
    known = {item["name"] for item in document["inputs"]}
    for layer in document["layers"]:
        assert set(layer["inputs"]) <= known
        assert layer["name"] not in known
        known.add(layer["name"])
    assert known == set(net.graph)
    assert sum(layer["params"] for layer in document["layers"]) == document["params"] == net.params
    assert sum(layer["macs"] for layer in document["layers"]) == document["macs"] == net.macs
