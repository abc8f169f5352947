"""Light models of normal profiles."""

import numpy as np
import pytest

from cisa.errors import CisaError
from cisa.learning.light.adaptation import adapt_model, train_light_models
from cisa.learning.light.ensemble import create_detector
from cisa.learning.light.normal_profiles import has_normal_profiles
from cisa.learning.model.costs import load_default_costs
from cisa.learning.model.schema import load_model, save_model
from cisa.learning.training.settings import Policy
from tests.learning.scenarios import build_table

# By label: the service, and the typical `src_bytes` and `count`.
RECORD_TYPES = {
    "normal": ("http", 300, 4),
    "benign": ("smtp", 20_000, 4),
    "flood": ("http", 300, 400),
    "upload": ("http", 20_000, 4),  # normal for smtp, so only a profile per service can flag it
}


def generate_table(seed, **row_counts):
    rng = np.random.default_rng(seed)
    labels = np.repeat(list(row_counts), list(row_counts.values()))
    services, sizes, counts = map(np.array, zip(*(RECORD_TYPES[label] for label in labels), strict=True))
    sizes, counts = (values * rng.uniform(0.7, 1.3, len(labels)) for values in (sizes, counts))
    return build_table(labels, service=(1, services), src_bytes=(2, sizes), count=(3, counts))


def train_models(**options):
    table = generate_table(0, normal=600, benign=300, flood=200)
    return train_light_models(table, load_default_costs(), Policy(), **options)[0]


def predict_classes(model, table):
    return {model.classes[index] for index in create_detector(model).predict(table).decision}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("profiles") / "model.json"
    save_model(train_models(with_normal_profiles=True), path)
    return load_model(path)


def test_unknown_attack_is_flagged_only_with_normal_profiles(model):
    uploads = generate_table(1, upload=50)
    assert predict_classes(train_models(), uploads) == {"normal"}
    assert predict_classes(model, uploads) == {"anomaly"}
    detector = create_detector(model)
    assert detector.format_rule(detector.predict(uploads).rule[0]).startswith("normal:http")


def test_normal_records_and_known_attacks_retain_their_classes(model):
    assert predict_classes(model, generate_table(1, normal=200, benign=200)) == {"normal"}
    assert predict_classes(model, generate_table(1, flood=50)) == {"flood"}


def test_adaptation_refits_the_profiles_and_learns_the_new_attack(model):
    adapted, _ = adapt_model(model, generate_table(2, normal=300, upload=100), model.costs)
    assert has_normal_profiles(adapted)
    decisions = create_detector(adapted).predict(generate_table(3, upload=50)).decision
    assert decisions.all()
    assert np.mean(decisions == adapted.classes.index("upload")) >= 0.9
    assert predict_classes(adapted, generate_table(3, normal=100, benign=100)) == {"normal"}


def test_table_without_services_is_rejected():
    table = generate_table(0, normal=100, flood=100).select_columns(["src_bytes", "count"])
    with pytest.raises(CisaError, match="text column `service`"):
        train_light_models(table, load_default_costs(), Policy(), with_normal_profiles=True)
