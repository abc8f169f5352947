"""The builder's labels, its index of models, and the active model at a start."""

import numpy as np
import pytest
from msgspec.structs import replace

from cisa.actors.budget import Budget
from cisa.addresses import split_address
from cisa.builder import workspace
from cisa.builder.labelling import label_connections
from cisa.builder.service import ModelBuilder
from cisa.builder.workspace import Index, ModelRecord, Score, Workspace
from cisa.bus.coverage import SERVICES
from cisa.config import Cluster, Config, History
from cisa.daemon.model_host import DaemonModelHost, add_model, find_active_model
from cisa.errors import CisaError
from cisa.records import RECORD, SECOND, TCP, Outcome
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.outputs.factories import build_finding

ATTACKER = "203.0.113.9"
SERVER = "10.0.0.5"


def build_connections(*rows):
    """Build TCP connections from tuples of seconds, source, port and outcome."""
    records = np.zeros(len(rows), RECORD)
    for record, (seconds, source, port, outcome) in zip(records, rows, strict=True):
        record["time"] = (BASE_TIME_SECONDS + seconds) * SECOND
        record["src_hi"], record["src_lo"] = split_address(source)
        record["dst_hi"], record["dst_lo"] = split_address(SERVER)
        record["dst_port"] = port
        record["proto"] = TCP
        record["outcome"] = outcome
    return records


def get_labels(connections, *outcomes):
    column = label_connections(connections, outcomes)
    return [None if np.isnan(code) else column.categories[int(code)] for code in column.values]


def add_record(models, model_id):
    models.add_model(ModelRecord(model_id, 0, 1, ("normal", "flood"), (), 10, Score(1, 1, 1, 0, 0, 1)))
    models.get_model_path(model_id).write_text("{}")


@pytest.mark.parametrize("subject", [ATTACKER, "203.0.113.0/24"])
@pytest.mark.parametrize(
    ("is_true_positive", "expected"),
    [(True, ["port_scan", None]), (False, ["normal", "normal"]), (None, [None, None])],
)
def test_only_the_evidence_of_a_true_positive_is_an_attack(subject, is_true_positive, expected):
    connections = build_connections(
        (0, ATTACKER, 22, Outcome.REFUSED),
        (0, ATTACKER, 443, Outcome.ACCEPTED),
        (0, "198.51.100.1", 22, Outcome.REFUSED),
        (60, ATTACKER, 22, Outcome.REFUSED),
    )
    finding = build_finding(subject, services=SERVICES.pack_set(np.full(3, TCP), np.array([21, 22, 8080])))
    assert get_labels(connections, (finding, is_true_positive)) == [*expected, "normal", "normal"]


def test_the_clients_of_a_flooded_host_are_not_attacks():
    connections = build_connections(
        (0, ATTACKER, 80, Outcome.HALF_OPEN), (0, "10.0.0.9", 80, Outcome.ACCEPTED)
    )
    assert get_labels(connections, (build_finding(SERVER, "flood", kind="target"), True)) == ["flood", None]


def test_old_models_are_deleted_unless_a_rollback_can_reach_them(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_MODELS", 3)
    models = Workspace(tmp_path)
    models.save_index(Index(activations=(1,)))
    for model_id in range(1, 6):
        add_record(models, model_id)
    assert [model.id for model in Workspace(tmp_path).index.models] == [1, 4, 5]
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["1", "4", "5", "index"]


def test_a_newer_index_is_refused(tmp_path):
    Workspace(tmp_path).save_index(Index(version=2))
    with pytest.raises(CisaError, match="has version 2"):
        Workspace(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config(memory_mb=768), r"memory_mb = 976 or more \(got 768\)"),
        (Config(memory_mb=975), "memory_mb = 976 or more"),
        (Config(algorithms={"service_anomalies": {"file": "services.json"}}), "memory_mb = 1280 or more"),
        (Config(history=History(enabled=False)), "Set history.enabled = true, and restart"),
        (Config(algorithms={"model": {"enabled": False}}), "must be true"),
        (Config(cluster=Cluster(bus="nats://localhost", role="console")), "copy it to every worker"),
    ],
)
def test_a_refused_activation_changes_nothing(tmp_path, config, message):
    models = Workspace(tmp_path)
    add_record(models, 1)
    applied_configs = []
    builder = ModelBuilder(models, None, DaemonModelHost(config, None, applied_configs.append))
    with pytest.raises(CisaError, match=message):
        builder.activate_model(1)
    assert (applied_configs, Workspace(tmp_path).index.active_id) == ([], None)


@pytest.mark.parametrize("config", [Config(), Config(memory_mb=976)])
def test_an_activation_fits_in_the_budget_of_the_start(tmp_path, config):
    applied_configs = []
    DaemonModelHost(config, None, applied_configs.append).run_model(tmp_path / "1.json")
    start_budget = Budget.from_config(config, has_history=True)
    assert Budget.from_config(applied_configs[0], has_history=True) == start_budget
    assert start_budget.source_capacity > 300_000


def test_a_disabled_model_leaves_its_memory_to_the_tables():
    config = Config(algorithms={"model": {"enabled": False}})
    assert Budget.from_config(config, has_history=True).source_capacity > 600_000


def test_a_reload_of_memory_mb_does_not_allow_an_activation(tmp_path):
    applied_configs = []
    host = DaemonModelHost(Config(memory_mb=800), None, applied_configs.append)
    host.reload_config(Config(memory_mb=2048), applied_configs.append)
    with pytest.raises(CisaError, match="Restart it"):
        host.run_model(tmp_path / "1.json")


def test_a_rollback_returns_to_the_configured_model(tmp_path):
    config = Config(algorithms={"model": {"file": "configured.json", "costs": "costs.toml"}})
    models = Workspace(tmp_path)
    add_record(models, 1)
    applied_configs = []
    builder = ModelBuilder(models, None, DaemonModelHost(config, None, applied_configs.append))
    builder.activate_model(1)
    builder.roll_back_model()
    assert applied_configs == [add_model(config, models.get_model_path(1)), config]
    assert applied_configs[0].algorithms["model"]["costs"] == "costs.toml"


def test_a_damaged_active_model_does_not_prevent_a_start(tmp_path, caplog):
    models = Workspace(tmp_path)
    add_record(models, 1)
    models.save_index(replace(models.index, activations=(1,)))
    assert find_active_model(Config(), models) is None
    assert "the built model 1 is off" in caplog.text
