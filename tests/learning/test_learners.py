import msgspec
import numpy as np
import pytest

from cisa.errors import CisaError
from cisa.learning.data.labels import get_true_classes
from cisa.learning.data.table import Table
from cisa.learning.model.costs import CostMatrices, Costs, load_default_costs, read_costs
from cisa.learning.model.detector import Detector
from cisa.learning.training.evaluation import evaluate_model
from cisa.learning.training.samples import RuleList
from cisa.learning.training.settings import Base, Method, Settings
from cisa.learning.training.trainer import train_model
from tests.learning.scenarios import RecordingSource, build_table

COSTS = load_default_costs()
LEARNER_SETTINGS = [
    Settings(),
    Settings(base=Base.RIPPER, rounds=3),
    Settings(Method.ADACOST, rounds=4),
    Settings(Method.RIPPER),
]


def generate_table(seed, count=3000, noise=0.0) -> Table:
    """Generate rows where dos depends on `rate` (http only) and u2r on `size` (ftp only)."""
    rng = np.random.default_rng(seed)
    service = rng.choice(["http", "smtp", "ssh", "ftp"], count)
    size = rng.integers(0, 1000, count)
    rate = rng.integers(0, 100, count)
    labels = np.select(
        [(service == "http") & (rate > 70), (service == "ftp") & (size > 800)], ["dos", "u2r"], "normal"
    )
    labels = np.where(rng.random(count) < noise, "normal", labels)
    return build_table(
        labels, service=(1, service), size=(2, size), rate=(3, rate), idle=(3, rng.random(count))
    )


def compute_reference_probabilities(stage, table, row):
    """Return the class probabilities of `stage` for `row` by evaluating each rule directly."""

    def is_satisfied(condition):
        values, names = table.columns[condition.feature]
        if names:
            return (names[int(values[row])] in condition.value) == (condition.operator == "in")
        return (values[row] <= condition.value) == (condition.operator == "<=")

    first_matches = [
        next(rule for rule in estimator.rules if all(map(is_satisfied, rule.conditions)))
        for estimator in stage.estimators
    ]
    votes = sum(
        estimator.weight * np.array(rule.probabilities)
        for estimator, rule in zip(stage.estimators, first_matches, strict=True)
    )
    return votes / votes.sum()


@pytest.mark.parametrize("settings", LEARNER_SETTINGS, ids=["cascade", "cascade-ripper", "adacost", "ripper"])
def test_learner_generalises_and_scheduling_preserves_training_decisions(settings):
    table = generate_table(0, noise=0.02)
    model = train_model(table, COSTS, settings)
    assert evaluate_model(model, table, COSTS).disagreements == 0
    result = evaluate_model(model, generate_table(1), COSTS)
    assert min(result.model.recall) > 0.95
    assert result.model.average_cost < result.cost_without_detection / 4
    assert result.model.feature_cost <= result.unscheduled_feature_cost


def test_bit_vectors_match_direct_rule_evaluation():
    model = train_model(generate_table(0, noise=0.2), COSTS, Settings(Method.ADACOST, rounds=3, leaves=100))
    table = generate_table(1, 300)
    assert len(model.stages[0].estimators[0].rules) > 64
    expected = [compute_reference_probabilities(model.stages[0], table, row) for row in range(len(table))]
    assert Detector(model, scheduled=False).predict(table).probabilities == pytest.approx(np.array(expected))


@pytest.mark.parametrize("method", [Method.CASCADE, Method.RIPPER])
def test_costly_feature_is_fetched_only_for_remaining_rules(method):
    table = generate_table(1)
    source = RecordingSource(table)
    Detector(train_model(generate_table(0), COSTS, Settings(method))).predict(source)
    services = np.array(table.columns["service"].categories)[table.columns["service"].values.astype(int)]
    assert np.mean(services[source.fetched_rows["rate"]] == "http") > 0.9


def test_cost_exponent_prefers_the_cheaper_of_two_similar_features():
    rng = np.random.default_rng(0)
    is_attack = rng.random(2000) < 0.3
    cheap = is_attack | (rng.random(2000) < 0.002)
    table = build_table(np.where(is_attack, "dos", "normal"), cheap=(1, cheap), costly=(3, is_attack))

    def get_first_feature(cost_exponent):
        model = train_model(table, COSTS, Settings(Method.RIPPER, cost_exponent=cost_exponent))
        return next(model.stages[0].iter_rules()).conditions[0].feature

    assert get_first_feature(0) == "costly"
    assert get_first_feature(0.5) == "cheap"


def test_partial_features_give_probabilities():
    detector = Detector(train_model(generate_table(0), COSTS, Settings()))
    source = RecordingSource(generate_table(1))
    predictions = detector.predict(source, max_level=1)
    assert source.fetched_rows.keys() == {"service"}
    assert predictions.probabilities.sum(axis=1) == pytest.approx(1)
    assert 0.5 < predictions.confidence.mean() < detector.predict(source).confidence.mean()


def test_new_damage_changes_decisions_without_training():
    table = generate_table(0, noise=0.5)
    model = train_model(table, COSTS, Settings(Method.ADACOST, leaves=6))
    is_dos = get_true_classes(generate_table(0), COSTS, model.classes) == model.classes.index("dos")

    def compute_challenge_rate(damage):
        costs = msgspec.structs.replace(COSTS, damage={"dos": damage, "u2r": 100})
        return np.mean(Detector(model, costs).predict(table).decision[is_dos] > 0)

    assert compute_challenge_rate(11) < 0.1
    assert compute_challenge_rate(500) > 0.9


def test_the_base_learner_can_be_replaced():
    def split_by_service(samples, weights, seed):
        service_bins = samples.features[0]
        conjunctions = [
            [service_bins.build_condition(index, True)] for index in range(service_bins.bin_count - 1)
        ]
        return RuleList(conjunctions, samples.bins[:, 0].astype(int))

    assert train_model(generate_table(0), COSTS, Settings(), split_by_service).get_required_features() == {
        "service"
    }


def test_a_service_that_only_attacks_used_in_training_is_not_an_attack():
    labels = ["normal", "dos"] * 500
    services = ["http", "ntp"] * 500
    model = train_model(
        build_table(labels, service=(1, services), size=(2, [90, 5] * 500)), COSTS, Settings()
    )
    assert Detector(model).predict(build_table(["normal"], service=(1, ["ntp"]), size=(2, [90]))).stage == 1


def test_unseen_category_is_accepted_at_prediction():
    table = build_table(["normal"], service=(1, ["gopher"]), size=(2, [5]), rate=(3, [np.nan]), idle=(3, [0]))
    assert Detector(train_model(generate_table(0), COSTS, Settings())).predict(table).decision.tolist() == [0]


def test_cost_matrices_match_the_paper():
    costs = Costs(challenge=10, damage={"probe": 2, "u2r": 100}, services={"ssh": {"probe": 40}})
    default_matrix, ssh_matrix = CostMatrices(costs, ["normal", "probe", "u2r"]).matrices
    assert default_matrix.tolist() == [[0, 0, 10], [2, 2, 10], [100, 100, 10]]
    assert ssh_matrix.tolist() == [[0, 10, 10], [40, 10, 10], [100, 10, 10]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chalenge = 5", "nearest valid one is `challenge`"),
        ("[damage]\ndos = -1", "damage"),
        (
            "[matrix]\nnormal = { normal = 0 }\ndos = { normal = 1, dos = 0 }",
            "matrix.normal must have one cost",
        ),
    ],
)
def test_invalid_costs_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "costs.toml").write_text(text)
    with pytest.raises(CisaError, match=message):
        read_costs(tmp_path / "costs.toml", COSTS)
