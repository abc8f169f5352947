import itertools
import re
import runpy
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from cisa.actors.pipeline import Pipeline
from cisa.algorithms.contract import Algorithm, Feature, Finding, Opinions
from cisa.algorithms.registry import BUILT_IN, load_algorithm_class
from cisa.config import Config
from cisa.errors import CisaError
from cisa.records import HOUR
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import hosts, packets
from cisa.testing import check, replay
from tests.support import ENVIRONMENT, ROOT, parse_json_lines, run_cli

CODE_BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
PLUGIN_CODE, OBSERVER_CODE, PLUGIN_TEST_CODE = (
    code for language, code in CODE_BLOCKS if language == "python"
)
PYPROJECT_TOML, PLUGIN_CONFIG, RIVER_CONFIG = (code for language, code in CODE_BLOCKS if language == "toml")


class ValidAlgorithm(Algorithm):
    classes = ("fine",)
    features = ("attempts",)

    def judge(self, sources):
        return Opinions(0)


def create_variant(**overrides):
    return type("Variant", (ValidAlgorithm,), overrides)


def create_pipeline(**tables):
    return Pipeline(Config(memory_mb=384, algorithms=tables))


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Install the plugin of the tutorial with pip, and return the target directory."""
    project_directory = tmp_path_factory.mktemp("tripwire")
    (project_directory / "tripwire.py").write_text(PLUGIN_CODE)
    (project_directory / "pyproject.toml").write_text(PYPROJECT_TOML)
    target_directory = tmp_path_factory.mktemp("site")
    pip_install = [sys.executable, "-m", "pip", "install", "-q"]
    offline_flags = ["--no-index", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([*pip_install, *offline_flags, "-t", target_directory, project_directory], check=True)
    return target_directory


def run_cli_with_plugin(site_directory, *arguments):
    environment = ENVIRONMENT | {"PYTHONPATH": f"{ROOT}:{site_directory}"}
    return parse_json_lines(run_cli(*arguments, env=environment).stdout)


def test_the_tutorial_plugin_has_at_most_30_lines():
    assert len(PLUGIN_CODE.splitlines()) <= 30


def test_the_tutorial_plugin_is_listed_but_disabled(site_directory):
    row_by_name = {row["name"]: row for row in run_cli_with_plugin(site_directory, "algorithms", "--json")}
    assert list(row_by_name) == [*BUILT_IN, "tripwire"]
    assert row_by_name["campaigns"]["enabled"] is True
    assert row_by_name["tripwire"]["enabled"] is False
    assert row_by_name["tripwire"]["options"] == {"ports": [23, 3389], "targets": 3}


def test_the_tutorial_plugin_flags_the_demo_campaigns(site_directory, tmp_path):
    config_path = tmp_path / "cisa.toml"
    config_path.write_text(PLUGIN_CONFIG)
    capture_path = write_pcap(tmp_path / "demo.pcap", scenarios.generate_demo_traffic())
    verdicts = run_cli_with_plugin(site_directory, "analyze", "--json", "--config", config_path, capture_path)
    reasons = [verdict["reason"] for verdict in verdicts if verdict["class"] == "tripwire"]
    assert len(reasons) == 24 + 50  # the members of the demo's two campaigns
    assert set(reasons) == {"Tried 4 targets on ports that nothing here uses."}


def test_the_tutorial_tests_pass(site_directory, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site_directory)
    test_path = tmp_path / "tutorial_tests.py"
    test_path.write_text(PLUGIN_TEST_CODE)
    namespace = runpy.run_path(test_path)
    tests = [value for name, value in namespace.items() if name.startswith("test_")]
    assert len(tests) == 2
    for test in tests:
        test()


def test_documented_observer_fits_in_30_lines_and_works():
    namespace = {}
    exec(OBSERVER_CODE, namespace)
    spam = packets(np.arange(40), "10.0.0.7", hosts("203.0.113.1", np.arange(40)), 40000, 25)
    relay = packets(np.arange(40), "10.0.0.8", "203.0.113.1", 40000 + np.arange(40), 25)
    incidents = replay(namespace["Spam"], spam, relay).incidents
    assert [(finding.subject, finding.label) for finding in incidents] == [("10.0.0.7", "spam")]
    assert len(OBSERVER_CODE.splitlines()) <= 30
    assert not hasattr(namespace["Spam"], "judge")
    check(namespace["Spam"])


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_algorithms_pass_the_contract_check(name):
    options = load_algorithm_class(BUILT_IN[name]).Options
    if len(options.__struct_defaults__) < len(options.__struct_fields__):
        pytest.skip("requires a trained model file; the tests of the algorithm call `check`")
    check(BUILT_IN[name])


def build_findings(subject):
    return [Finding(subject=subject, label="x", reason="", confidence=1, first_seen=0, last_seen=0)]


@pytest.mark.parametrize(
    ("table", "expected_error"),
    [
        ({}, "no such algorithm; there are rules, "),
        ({"import": "nowhere:Thing"}, "cannot import nowhere:Thing: ModuleNotFoundError"),
        ({"import": "json:Nothing"}, "has no attribute 'Nothing'"),
        ({"import": "json:JSONDecoder"}, "is not a subclass of"),
        ({"import": "plugins/mine.py"}, 'must look like "module:Class"'),
        ({"import": ValidAlgorithm, "enabled": "no"}, "true or false"),
        ({"import": BUILT_IN["flood"], "atempts": 1}, "nearest valid one is `attempts`"),
        ({"import": BUILT_IN["flood"], "attempts": "many"}, "Expected `int`"),
        ({"import": create_variant(__init__=lambda *_: 1 / 0)}, "ZeroDivisionError"),
        ({"import": create_variant(classes="fine")}, "`classes` must be a tuple"),
        ({"import": create_variant(classes=())}, "would never be called"),
        ({"import": create_variant(alerts=("bad",))}, "`alerts` names bad"),
        ({"import": create_variant(events="early")}, "no `observe`"),
        ({"import": create_variant(key="host")}, "`key` must be one of"),
        ({"import": create_variant(save=lambda _: 1)}, "both `save` and `load`"),
        ({"import": create_variant(features=("colour",))}, "no feature 'colour'"),
        ({"import": create_variant(features=(Feature("f", lambda _: [1, 2]),))}, "the feature f failed"),
        ({"import": create_variant(judge=lambda *_: None)}, "`judge` failed"),
        ({"import": create_variant(judge=lambda *_: Opinions(5))}, "must be an index into `classes`"),
        ({"import": create_variant(judge=lambda _, sources: sources.values.fill(0))}, "read-only"),
        ({"import": create_variant(review=lambda *_: build_findings("somebody"))}, "`review` failed"),
        ({"import": create_variant(monitor=lambda self: {"me": self})}, "`monitor` failed"),
        ({"import": create_variant(save=lambda self: self, load=print)}, "not serializable"),
        ({"import": "river.linear_model:LogisticRegression"}, "neither an anomaly detector nor a clusterer"),
        ({"import": "river.anomaly:HalfSpaceTrees", "parameters": {"trees": 3}}, "argument 'trees'"),
        ({"import": "river.anomaly:GaussianScorer"}, "scores one feature"),
    ],
)
def test_an_invalid_plugin_fails_at_startup_with_its_name_and_the_cause(table, expected_error):
    with pytest.raises(CisaError, match=rf"^algorithms?[. ]mine\b.*{re.escape(expected_error)}"):
        create_pipeline(mine=table)


def test_the_cli_reports_an_import_error_in_one_line(tmp_path):
    (tmp_path / "cisa.toml").write_text("[algorithms.mine]\nimport = 'nowhere:Thing'\n")
    result = run_cli("algorithms", "--config", tmp_path / "cisa.toml")
    assert result.returncode == 1
    assert re.fullmatch(r"cisa: algorithms.mine: cannot import nowhere:Thing: .*\n", result.stderr)


class MutatesSavedState(ValidAlgorithm):
    def __init__(self, options, context):
        super().__init__(options, context)
        self.source_count = np.zeros(1)

    def judge(self, sources):
        self.source_count += len(sources)
        return Opinions(0)

    def save(self):
        return self.source_count

    def load(self, state):
        self.source_count = state


CALL_COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("algorithm", "expected_error"),
    [
        (create_variant(judge=lambda *_: Opinions(0, confidence=1 / (1 + next(CALL_COUNTER)))), "two runs"),
        (create_variant(monitor=lambda _: {"deep": {"er": 1}}), "`deep` is not a number"),
        (create_variant(explain=lambda _, features, opinion: features["colour"]), "colour"),
        (MutatesSavedState, "return a copy"),
    ],
)
def test_check_detects_violations_that_the_smoke_test_misses(algorithm, expected_error):
    with pytest.raises((CisaError, KeyError), match=expected_error):
        check(algorithm)


@pytest.fixture(scope="module")
def traffic_with_scanner():
    rng = np.random.default_rng(1)
    scan, (scanner,) = scenarios.generate_scans(rng, 1, 500, 60)
    scan["time"] += 7 * HOUR
    return scenarios.generate_browsing(rng, 6000, 800, 600), scan, scanner


@pytest.mark.parametrize(
    ("model", "options"),
    [("HalfSpaceTrees", {}), ("LODA", {}), ("GaussianScorer", {"features": ["distinct_services"]})],
)
def test_a_river_detector_flags_the_scanner(traffic_with_scanner, model, options):
    *traffic, scanner = traffic_with_scanner
    result = replay(f"river.anomaly:{model}", *traffic, **options)
    assert scanner in {finding.subject for finding in result.incidents}
    assert len(result.incidents) <= 8
    assert result.opinions[scanner]["reason"].startswith(f"{model} gave it a score of ")


def test_a_river_clusterer_isolates_the_scanner(traffic_with_scanner):
    *traffic, scanner = traffic_with_scanner
    result = replay("river.cluster:DBSTREAM", *traffic, parameters={"clustering_threshold": 0.5})
    reasons = [opinion["reason"] for opinion in result.opinions.values()]  # a reason names the cluster
    assert reasons.count(result.opinions[scanner]["reason"]) <= 3
    assert sum(cluster["sources"] for cluster in result.monitor["sizes"]) == len(result.opinions)


@pytest.mark.parametrize("table", tomllib.loads(RIVER_CONFIG)["algorithms"].values())
def test_the_documented_river_models_pass_the_contract_check(table):
    options = {key: value for key, value in table.items() if key != "import"}
    check(table["import"], **options)
