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


@pytest.mark.parametrize("name", ["resnet18", "unet", "capsnet_decoder"])
def test_what_version_1_can_say_is_written_in_it(name):
    released = SCHEMA.parents[1] / "tests" / "stored" / "graph.schema.1.json"
    jsonschema.validate(json.loads(archdsl.load(name).to_json()), json.loads(released.read_text()))


def test_version_2_has_kinds_and_shared_weights():
    spec = "network N {\n input ids(5)\n shared words = embedding(9, 4)\n words -> gelu -> words\n}"
    document = json.loads(archdsl.parse(spec).to_json())
    jsonschema.validate(document, json.loads(SCHEMA.read_text()))
    first, *_, last = document["layers"]
    assert (document["version"], document["inputs"][0]["kind"]) == (2, "ids")
    assert (last["kind"], last["weights_of"], last["params"]) == ("tokens", first["name"], 0)
    assert sum(layer["params"] for layer in document["layers"]) == document["params"]
