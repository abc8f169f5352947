import json
import random

import pytest
from msgspec import Raw
from msgspec.structs import replace

from cisa.cli.datasets import Dataset
from cisa.errors import CisaError
from cisa.learning.export.scripts import SURICATA, generate_script
from cisa.learning.light.ensemble import create_detector
from cisa.learning.model.costs import load_default_costs
from cisa.learning.model.schema import MAX_BYTES, load_model, save_model
from cisa.learning.training.settings import Settings
from cisa.learning.training.trainer import train_model

MUTATION_VALUES = [
    None,
    -1,
    0,
    1e308,
    2**70,
    True,
    "",
    "x",
    "\0",
    "in",
    "count",
    "service",
    [],
    [[]],
    {},
    {"a": 1},
]


def iter_json_entries(node):
    """Yield (container, key) for every value nested in `node`."""
    for key in range(len(node)) if isinstance(node, list) else node:
        yield node, key
        if isinstance(node[key], list | dict):
            yield from iter_json_entries(node[key])


@pytest.mark.parametrize("is_light", [False, True])
def test_mutated_model_runs_or_is_rejected(site, tmp_path, is_light):
    table = Dataset(str(site / "training.pcap"), site / "labels.csv").read_labelled_rows()
    path = tmp_path / "model"
    rng = random.Random(0)
    outcomes = set()
    model = train_model(
        table.select_columns(["service", "flag", "count"]), load_default_costs(), Settings(rounds=1, leaves=3)
    )
    if is_light:
        model = load_model(site / "light")
        stages = tuple(replace(stage, estimators=stage.estimators[:1]) for stage in model.stages[-1:])
        model = replace(model, stages=stages, plain_tree=None, history=Raw(b"null"))
    save_model(model, path)
    text = path.read_text()
    sample = table.take_rows(list(range(0, len(table), 100)))
    for _ in range(400):
        mutated = json.loads(text)
        node, key = rng.choice(list(iter_json_entries(mutated)))
        if rng.random() < 0.3:
            del node[key]
        else:
            node[key] = rng.choice(MUTATION_VALUES)
        path.write_text(json.dumps(mutated))
        try:
            model = load_model(path)
            model.require_features(sample.columns, "the sample")
            assert create_detector(model).predict(sample).probabilities.sum(axis=1) == pytest.approx(1)
            generate_script(model, SURICATA, 3)
            outcomes.add("ran")
        except CisaError:
            outcomes.add("rejected")
    assert outcomes == {"ran", "rejected"}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[: len(data) // 2], "the model is damaged"),
        (lambda data: b"", "not a model file"),
        (lambda data: b"\x80\x04" + data, "not UTF-8"),
        (lambda data: data.replace(b'"version":1', b'"version":2'), "model format 2"),
        (lambda data: b'{"format":"cisa-model","x":' + b"[" * 100_000, "the model is damaged"),
        (lambda data: data + b" " * MAX_BYTES, "larger than a model may be"),
    ],
    ids=["truncated", "empty", "binary", "newer", "deep", "huge"],
)
def test_corrupt_file_error_names_the_cause(site, tmp_path, corrupt, message):
    (tmp_path / "model").write_bytes(corrupt((site / "model").read_bytes()))
    with pytest.raises(CisaError, match=message):
        load_model(tmp_path / "model")
