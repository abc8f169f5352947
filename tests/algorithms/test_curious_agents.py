"""The agents' layers, and `cisa novelty` on KDD-format records."""

import numpy as np
import polars as pl
import pytest

from cisa.algorithms.curiosity.agents import AGENTS, get_agent_parameters
from cisa.algorithms.curiosity.evaluation import BEST_PAPER_AGENT, PAPER_RESULTS, GroundTruth
from cisa.algorithms.curiosity.kdd import score_records
from cisa.algorithms.curiosity.layers import STANLEY_ALPHA, create_agent_state, present_batch
from cisa.learning.data.kdd import LABEL, read_kdd
from tests.support import run_cli

BASELINE_OBSERVATION = [5, 0, 0]
DISTANT_OBSERVATION = [0, 0, 9]
HTTP_RECORD = "0,tcp,http,SF,200,3000" + ",0" * 35
ROOT_SHELL_RECORD = "90,tcp,telnet,SF,1500,9000" + ",0" * 7 + ",1" + ",0" * 27


def score_observations(parameters, observations):
    observations = np.array(observations, np.float32)
    scores = np.empty(len(observations))
    present_batch(parameters, create_agent_state(parameters, observations.shape[1]), observations, scores)
    return scores


@pytest.mark.parametrize("agent", ["som-n", "kmeans-n", "sart-n"])
def test_novelty_follows_stanley_model(agent):
    parameters = get_agent_parameters(agent)
    expected = [1.0]
    for _ in range(39):
        novelty = expected[-1]
        expected.append(novelty + (STANLEY_ALPHA * (1 - novelty) - 1) / parameters.habituation_tau)
    assert score_observations(parameters, [BASELINE_OBSERVATION] * 40) == pytest.approx(expected)


@pytest.mark.parametrize("agent", ["kmeans-n", "sart-n"])
def test_novelty_recovers_during_absence(agent):
    def score_after_absence(length):
        observations = [BASELINE_OBSERVATION] * 40 + [DISTANT_OBSERVATION] * length + [BASELINE_OBSERVATION]
        return score_observations(get_agent_parameters(agent), observations)[-1]

    assert score_after_absence(1) < 0.1 < score_after_absence(50) < 0.9 < score_after_absence(1000)


def test_interest_peaks_at_moderate_novelty():
    interest = score_observations(get_agent_parameters("som-i"), [BASELINE_OBSERVATION] * 20)
    assert interest.argmax() == 1
    assert interest[0] < 0.2 < 0.9 < interest[1]
    assert interest[-1] < 0.01


@pytest.mark.parametrize("agent", ["kmeans-n", "sart-n"])
def test_on_events_scores_constant_slope_low_and_its_reversal_high(agent):
    observations = [[10 * step, 0, 0] for step in (*range(1, 30), 28)]
    scores = score_observations(get_agent_parameters(agent, on_events=True), observations)
    assert scores[-2] < 0.1 < 0.9 < scores[-1]


def test_full_agent_replaces_centroid_with_highest_novelty():
    observations = []
    for index in range(200):
        observations += [BASELINE_OBSERVATION, [100 * index, 50, 0]]
    scores = score_observations(get_agent_parameters("kmeans-n")._replace(max_centroids=4), observations)
    assert scores[1::2].min() == 1
    assert scores[100::2].max() < 0.1


@pytest.mark.parametrize("on_events", [False, True])
@pytest.mark.parametrize("agent", AGENTS)
def test_score_does_not_depend_on_later_records(agent, on_events, tmp_path):
    rng = np.random.default_rng(0)
    services = [*rng.choice(["http", "smtp"], 200), *rng.choice(["auth", "ftp"], 100)]
    sizes = rng.lognormal(np.linspace(3, 12, 300)).astype(int)
    lines = [f"0,tcp,{service},SF,{size}{',0' * 36}\n" for service, size in zip(services, sizes, strict=True)]
    path = tmp_path / "records"
    path.write_text("".join(lines))
    records = read_kdd(path)
    parameters = get_agent_parameters(agent, on_events=on_events)
    expected = score_records(records.head(200), parameters)
    assert score_records(records, parameters)[:200].tolist() == expected.tolist()


def test_normal_records_do_not_end_attack_run():
    labels = pl.Series(["smurf", "normal", "smurf", "satan", "neptune", "smurf", "normal"])
    assert [starts.tolist() for starts in GroundTruth(labels).run_starts] == [[3], [0, 4, 5], [], []]


def test_command_prints_one_score_per_record_and_ignores_labels(tmp_path):
    lines = [HTTP_RECORD] * 50 + [ROOT_SHELL_RECORD] + [HTTP_RECORD] * 5
    unlabelled_path = tmp_path / "unlabelled"
    unlabelled_path.write_text("\n".join(lines))
    labelled_path = tmp_path / "labelled"
    labelled_path.write_text("".join(f"{line},smurf.\r\n" for line in lines), encoding="utf-8-sig")
    output = run_cli("novelty", unlabelled_path).stdout
    scores = np.array(output.split(), float)
    assert len(scores) == len(lines)
    assert scores[1:].argmax() + 1 == 50
    assert run_cli("novelty", labelled_path).stdout == output


def test_unknown_agent_is_usage_error(tmp_path):
    result = run_cli("novelty", tmp_path, "--agent", "tom")
    assert result.returncode == 2
    assert "kmeans-n" in result.stderr


def test_default_agent_matches_best_paper_agent_at_half_its_false_positive_rate(corpus):
    paths = [corpus / "kdd" / name for name in ("kddcup.data_10_percent.gz", "corrected.gz")]
    records = pl.concat(map(read_kdd, paths))
    scores = score_records(records, get_agent_parameters("kmeans-c"))
    run_starts = GroundTruth(records[LABEL].head(500_000)).run_starts
    assert [len(starts) for starts in run_starts] == [45, 50, 23, 42]
    for record_count, paper_rates in PAPER_RESULTS.items():
        *detection_rates, false_positive_rate = paper_rates[BEST_PAPER_AGENT]
        ground_truth = GroundTruth(records[LABEL].head(record_count))
        assert ground_truth.compute_false_positive_rate(scores, detection_rates) <= false_positive_rate / 2
