"""Backward compatibility with format 1 files, which were created from the mining tutorial's traffic."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from cisa.learning.mining.feature_file import read_features
from cisa.synthetic.office import write_tutorial
from tests.support import run_cli

PASSWORD_GUESS_COUNT = 600


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parent / "released/1.zip", directory)
    write_tutorial(directory)
    return directory


def count_predictions(released_directory, model):
    result = run_cli("predict", model, "later.pcap", cwd=released_directory)
    assert result.returncode == 0, result.stderr
    return Counter(result.stdout.split())


@pytest.mark.parametrize(("model", "verdict"), [("guessing.json", "guessing"), ("patterns.json", "anomaly")])
def test_released_model_detects_password_guessing(released_directory, model, verdict):
    assert count_predictions(released_directory, model)[verdict] == pytest.approx(
        PASSWORD_GUESS_COUNT, rel=0.05
    )


@pytest.mark.parametrize("model", ["services.json", "sequences.json"])
def test_released_model_accepts_normal_connections(released_directory, model):
    verdicts = count_predictions(released_directory, model)
    assert verdicts["normal"] > 0.95 * verdicts.total()


def test_released_light_models_adapt(released_directory):
    result = run_cli("adapt", "light.json", "later.pcap", "--labels", "later.csv", cwd=released_directory)
    assert result.returncode == 0, result.stderr
    assert count_predictions(released_directory, "light.json")["guessing"] == pytest.approx(
        PASSWORD_GUESS_COUNT, rel=0.05
    )


def test_released_feature_file_loads(released_directory):
    assert len(read_features(released_directory / "features.toml")) == 25
