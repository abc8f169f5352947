"""Training, inference and adaptation of light models."""

import json

import msgspec
import numpy as np
import pytest

from cisa.errors import CisaError
from cisa.learning.light.adaptation import adapt_model, train_light_models
from cisa.learning.light.ensemble import create_detector
from cisa.learning.light.history import History, ModelEntry, decode_history
from cisa.learning.light.learning import compute_similarity
from cisa.learning.model.costs import load_default_costs
from cisa.learning.model.schema import load_model, save_model
from cisa.learning.training.settings import Eviction, Policy
from tests.learning.scenarios import RecordingSource, build_table

COSTS = load_default_costs()
# The label, the service and the feature offsets of each type of generated row.
ROW_TYPES = {
    "overflow": ("overflow", "ftp", {"size": 5000}),
    "short overflow": ("overflow", "ftp", {"size": -5000}),
    "flood": ("flood", "http", {"rate": 500}),
    "drain": ("drain", "smtp", {"rate": -500}),
    "sweep": ("sweep", "ssh", {"spread": 500}),
    "backup": ("normal", "ftp", {"size": 5000}),
}


def generate_batch(seed, *row_types, normal_count=600):
    """Generate `normal_count` normal rows, followed by 60 rows for each key of `ROW_TYPES` in `row_types`."""
    rng = np.random.default_rng(seed)
    labels = ["normal"] * normal_count + [ROW_TYPES[name][0] for name in row_types for _ in range(60)]
    service = [*rng.choice(["http", "smtp", "ssh", "ftp", "dns"], normal_count)]
    service += [ROW_TYPES[name][1] for name in row_types for _ in range(60)]
    numeric_columns = {name: rng.integers(0, 100, len(labels)) for name in ("size", "rate", "spread")}
    for index, name in enumerate(row_types):
        for feature, offset in ROW_TYPES[name][2].items():
            numeric_columns[feature][normal_count + 60 * index :][:60] += offset
    levels = {"size": 2, "rate": 3, "spread": 3}
    return build_table(
        labels, service=(1, service), **{name: (levels[name], numeric_columns[name]) for name in levels}
    )


def decode_categories(column):
    return np.array(column.categories)[column.values.astype(int)]


def predict_labels(model, table, **options):
    return np.array(model.classes)[create_detector(model).predict(table, **options).decision]


def compute_total_cost(model, table):
    labels = decode_categories(table.labels)
    alarms = predict_labels(model, table) != "normal"
    return sum(
        COSTS.challenge if is_alarm else COSTS.get_damage(label)
        for label, is_alarm in zip(labels, alarms, strict=True)
    )


def train_on_stream(policy, *batches):
    """Train on the first of `batches` and adapt to the others. Return the model and the changes per batch."""
    model, _ = train_light_models(generate_batch(0, *batches[0]), COSTS, policy)
    change_log = []
    for seed, row_types in enumerate(batches[1:], 1):
        model, changes = adapt_model(model, generate_batch(seed, *row_types), COSTS)
        change_log.append([(change.action, change.name) for change in changes])
    return model, change_log


@pytest.fixture(scope="module")
def model():
    return train_on_stream(Policy(), ["overflow", "flood", "drain", "sweep"])[0]


def test_each_attack_gets_a_model_with_only_its_relevant_features(model):
    features = {
        name: light_model.get_feature_names() - {"service"}
        for name, light_model in model.light_models.items()
    }
    assert features == {
        "overflow@1": {"size"},
        "flood@1": {"rate"},
        "drain@1": {"rate"},
        "sweep@1": {"spread"},
    }


def test_ensemble_classifies_a_new_batch_correctly(model):
    table = generate_batch(9, "overflow", "flood", "drain", "sweep")
    assert (predict_labels(model, table) == decode_categories(table.labels)).all()


def test_attack_is_attributed_to_the_rule_of_a_light_model(model):
    table = generate_batch(9, "overflow", "flood", "drain", "sweep")
    detector = create_detector(model)
    assert detector.format_rule(detector.predict(table).rule[-1]).startswith("sweep@1: sweep :- ")


def test_costly_features_are_computed_only_for_rows_that_need_them(model):
    table = generate_batch(9, "overflow", "flood")
    source = RecordingSource(table)
    predictions = create_detector(model).predict(source)
    services = decode_categories(table.columns["service"])
    assert "dns" not in services[source.fetched_rows["rate"]]
    assert "overflow" not in decode_categories(table.labels)[source.fetched_rows["rate"]]
    expected_cost = sum(
        len(set(rows)) * model.features[name].cost for name, rows in source.fetched_rows.items()
    )
    assert predictions.cost.sum() == expected_cost
    assert expected_cost < create_detector(model, scheduled=False).predict(table).cost.sum() + 1


def test_models_above_the_maximum_level_do_not_run(model):
    source = RecordingSource(generate_batch(9, "overflow", "flood"))
    under_load = create_detector(model).predict(source, max_level=2)
    assert source.fetched_rows.keys() == {"service", "size"}
    assert (under_load.decision[600:660] == model.classes.index("overflow")).all()


def test_similarity_is_weighted_by_feature_cost(model):
    flood, drain, sweep = (model.light_models[f"{name}@1"] for name in ("flood", "drain", "sweep"))
    assert compute_similarity(flood.get_feature_names(), drain.get_feature_names(), model.features) > 0.9
    assert compute_similarity(flood.get_feature_names(), sweep.get_feature_names(), model.features) < 0.1


def test_models_that_share_a_costly_feature_are_clustered():
    clustered_model = train_on_stream(Policy(similarity=0.5), ["overflow", "flood", "drain", "sweep"])[0]
    assert sorted(light_model.attacks for light_model in clustered_model.light_models.values()) == [
        ("drain", "flood"),
        ("overflow",),
        ("sweep",),
    ]
    table = generate_batch(9, "flood", "drain")
    assert (predict_labels(clustered_model, table) == decode_categories(table.labels)).all()


def test_adapting_costs_less_than_a_frozen_model():
    stream = [["flood"]] + [["sweep"]] * 3 + [["flood", "overflow"]] * 3 + [["sweep"]] * 3
    frozen_model, _ = train_on_stream(Policy(patience=2), stream[0])
    model = frozen_model
    adaptive_cost = 0
    frozen_cost = 0
    actions = set()
    for seed, row_types in enumerate(stream[1:], 1):
        table = generate_batch(seed, *row_types)
        adaptive_cost += compute_total_cost(model, table)
        frozen_cost += compute_total_cost(frozen_model, table)
        model, changes = adapt_model(model, table, COSTS)
        actions |= {(change.action, change.name) for change in changes}
    assert adaptive_cost < 0.75 * frozen_cost
    assert {("retired", "flood@1"), ("revived", "flood@1"), ("revived", "sweep@2")} <= actions


def test_model_stays_active_while_its_attack_is_absent():
    model, change_log = train_on_stream(Policy(), ["flood"], ["sweep"], [])
    assert change_log == [[("added", "sweep@2")], []]
    assert set(predict_labels(model, generate_batch(9, "flood"))[600:]) == {"flood"}


def test_model_is_retired_when_it_matches_normal_traffic():
    model, change_log = train_on_stream(Policy(), ["overflow", "flood"], ["backup"])
    assert change_log == [[("retired", "overflow@1")]]
    assert set(predict_labels(model, generate_batch(9, "backup"))) == {"normal"}


def test_a_period_merges_the_models_of_one_attack():
    model, change_log = train_on_stream(Policy(period=3), ["overflow"], ["short overflow"], ["flood"])
    assert change_log[0] == [("retired", "overflow@1"), ("added", "overflow@2")]
    assert sorted(model.light_models) == ["flood@3", "overflow@1-3"]
    assert set(predict_labels(model, generate_batch(9, "overflow", "short overflow"))[600:]) == {"overflow"}


def test_a_sample_of_an_attack_needs_no_normal_rows(model):
    adapted = adapt_model(model, generate_batch(1, "short overflow", "overflow", normal_count=0), COSTS)[0]
    assert set(predict_labels(adapted, generate_batch(9, "short overflow"))[600:]) == {"overflow"}


@pytest.mark.parametrize(
    ("eviction", "expected_evicted"), [("lru", "stale"), ("lfu", "rare"), ("score", "poor")]
)
def test_retired_models_are_evicted_by_policy(model, eviction, expected_evicted):
    def build_entry(last_active_batch=9, active_batch_count=8, score=0.9):
        return ModelEntry(model.light_models["flood@1"], 1, 1, last_active_batch, active_batch_count, score)

    retired = {
        "stale": build_entry(last_active_batch=8),
        "rare": build_entry(active_batch_count=1),
        "poor": build_entry(score=0.1),
    }
    history = History(Policy(bin_size=2, eviction=Eviction(eviction)), batch_count=10, retired=retired)
    assert history.evict_retired_models() == [expected_evicted]
    assert len(history.retired) == 2


def test_history_size_is_bounded():
    model = train_on_stream(Policy(period=2), *[["flood"]] * 8)[0]
    history = decode_history(model)
    assert len(history.active) == 1
    assert len(history.examples["size"]) == 2 * 660


@pytest.mark.parametrize(
    "corrupt_history",
    [
        lambda history: history["examples"]["size"].pop(),
        lambda history: history["examples"]["size"].__setitem__(0, "many"),
        lambda history: history["examples"].pop("rate"),
        lambda history: history["policy"].update(period=0),
        lambda history: history["active"]["flood@1"]["light"]["rules"][0]["when"][0].__setitem__(0, "colour"),
    ],
)
def test_corrupt_history_prevents_adaptation_but_not_prediction(model, tmp_path, corrupt_history):
    history = json.loads(bytes(model.history))
    corrupt_history(history)
    save_model(msgspec.structs.replace(model, history=msgspec.Raw(json.dumps(history))), tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert "flood" in predict_labels(loaded, generate_batch(1, "flood"))
    with pytest.raises(CisaError, match="damaged"):
        adapt_model(loaded, generate_batch(1, "flood"), COSTS)
