"""The sparse suffix tree, the trace reader, and the commands on system-call traces."""

import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cisa.errors import CisaError
from cisa.learning.anomalies.evaluation import compute_roc_auc
from cisa.learning.anomalies.model import load_anomaly_model
from cisa.learning.anomalies.profile import Examples
from cisa.learning.anomalies.sequences import SequenceProfile
from cisa.learning.anomalies.suffix_tree import build_suffix_tree
from cisa.learning.anomalies.traces import read_traces
from cisa.learning.model.schema import load_model
from tests.learning.adfa import compute_unseen_ngram_fractions, read_adfa
from tests.support import parse_json_lines, run_cli

STRACE_OUTPUT = """\
execve("/bin/cat", ["cat"], 0x7ffc /* 3 vars */) = 0
[pid  4242] 12:00:01.5 openat(AT_FDCWD, "a\\nexit(", O_RDONLY <unfinished ...>
--- SIGCHLD {si_signo=SIGCHLD} ---
4242  <... openat resumed>) = 3
4242  close(3) = 0
+++ exited with 0 +++
"""


def read_tokens(path):
    traces, _ = read_traces(path)
    return [traces.vocabulary[symbol] for symbol in traces.symbols]


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=30), min_size=1, max_size=8))
def test_probabilities_of_the_next_symbol_sum_to_one(sequences):
    lengths = np.array([len(sequence) for sequence in sequences])
    tree = build_suffix_tree(np.concatenate(sequences), lengths, alphabet_size=5)
    extended = np.array([[*sequences[0], symbol] for symbol in range(5)])
    surprisals, _ = tree.compute_surprisals(extended.ravel(), np.full(5, extended.shape[1]))
    last_surprisals = surprisals.reshape(extended.shape)[:, -1]
    assert (2**-last_surprisals).sum() == pytest.approx(1)


def test_wildcards_skip_random_symbols():
    def generate_sequences(seed):
        """Generate sequences of three random symbols followed by a copy of the first."""
        rows = np.random.default_rng(seed).integers(1, 30, (2000, 4))
        rows[:, 3] = rows[:, 0]
        return rows.ravel(), np.full(2000, 4)

    tree = build_suffix_tree(*generate_sequences(0), alphabet_size=30)
    surprisals, _ = tree.compute_surprisals(*generate_sequences(1))
    mean_surprisals = surprisals.reshape(-1, 4).mean(axis=0)
    assert mean_surprisals[3] < mean_surprisals[1] - 1.5


def test_context_does_not_cross_sequence_boundaries():
    tree = build_suffix_tree(np.tile([1, 2, 3], 50), np.full(50, 3), alphabet_size=5)
    surprisals, _ = tree.compute_surprisals(np.array([1, 2, 3, 2, 2, 1, 2, 3]), np.array([3, 2, 3]))
    assert surprisals[:3].tolist() == surprisals[5:].tolist()


@pytest.mark.parametrize(
    "text", ["open read close", "\ufeffopen\r\nread\r\nclose\r\n", " open\tread  close \n\n"]
)
def test_reader_accepts_any_whitespace_and_a_byte_order_mark(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    assert read_tokens(tmp_path / "trace") == ["open", "read", "close"]


def test_reader_parses_strace_output_and_logs_skipped_files(tmp_path, caplog):
    (tmp_path / "cat.strace").write_text(STRACE_OUTPUT)
    (tmp_path / "README").write_text("Traces of cat, by strace.")
    assert read_tokens(tmp_path) == ["execve", "openat", "close"]
    assert "README" in caplog.text


@given(st.binary(max_size=60), st.integers(0, 200))
def test_corrupt_archive_is_read_or_rejected(tmp_path_factory, replacement, offset):
    path = tmp_path_factory.getbasetemp() / "corrupt.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("normal/one", "1 2 3 " * 20)
    original = path.read_bytes()
    path.write_bytes(original[:offset] + replacement + original[offset + len(replacement) :])
    try:
        assert len(read_traces(path)[0]) == 1
    except CisaError as error:
        assert str(path) in str(error)


@pytest.fixture(scope="module")
def trace_directory(tmp_path_factory):
    """Create a directory with traces for training and testing, and a `model` trained on the former."""
    directory = tmp_path_factory.mktemp("traces")
    rng = np.random.default_rng(0)
    normal_fragments = ["open read read close", "stat open mmap close", "poll recv send"]
    attack_fragments = {"shell": "socket dup2 dup2 execve", "wiper": "stat open close close close"}

    def write_traces(subdirectory, count, extra_fragments=()):
        (directory / subdirectory).mkdir(parents=True)
        for index in range(count):
            fragments = rng.choice([*normal_fragments, *extra_fragments], 30)
            (directory / subdirectory / f"{index:03}").write_text(" ".join(fragments))

    write_traces("training", 200)
    write_traces("test/normal", 100)
    for name, fragment in attack_fragments.items():
        write_traces(f"known/{name}_1", 3, [fragment])
        write_traces(f"test/attacks/{name}_2", 10, [fragment])
    options = ("--anomaly", "sequences", "--false-alarms", 0.02, "--known-attacks", directory / "known")
    result = run_cli("train", directory / "training", *options, "--out", directory / "model")
    assert "it can name shell, wiper" in result.stdout, result.stderr
    return directory


def test_evaluate_counts_detected_and_identified_attacks(trace_directory):
    output = run_cli("evaluate", trace_directory / "model", trace_directory / "test", "--json").stdout
    (result,) = parse_json_lines(output)
    assert result["area_under_roc"] == 1
    assert result["false_alarms"] <= 0.06
    assert [list(attack.values()) for attack in result["attacks"]] == [
        ["shell", 10, 10, 10],
        ["wiper", 10, 10, 10],
    ]


def test_predict_reports_the_nearest_attack(trace_directory):
    output = run_cli("predict", trace_directory / "model", trace_directory / "test", "--json").stdout
    first, *_, last = parse_json_lines(output)
    assert first["file"] == "test/attacks/shell_2/000"
    assert first["class"] == "shell"
    assert first["score"] > first["threshold"]
    assert first["reason"].endswith("the nearest known attack is shell.")
    assert last["class"] == "normal"


@pytest.mark.parametrize("field", ["back", "children", "contexts", "branches", "symbols", "counts"])
def test_tree_with_a_truncated_list_is_rejected(trace_directory, tmp_path, field):
    model = json.loads((trace_directory / "model").read_text())
    model["profile"]["tree"][field].pop()
    (tmp_path / "model").write_text(json.dumps(model))
    with pytest.raises(CisaError, match="damaged"):
        load_anomaly_model(tmp_path / "model")


def test_anomaly_model_is_rejected_as_an_attack_model(trace_directory):
    with pytest.raises(CisaError, match="not one of anomalies"):
        load_model(trace_directory / "model")


def test_suffix_tree_outperforms_ngram_lookup_on_adfa(corpus):
    (training, _), (normal, _), (attacks, _) = read_adfa(corpus)
    profile = SequenceProfile.fit(Examples(traces=training))
    tree_scores = [profile.score_examples(Examples(traces=traces)).scores for traces in (normal, attacks)]
    ngram_scores = [compute_unseen_ngram_fractions(training, traces, 7) for traces in (normal, attacks)]
    assert compute_roc_auc(*tree_scores) > compute_roc_auc(*ngram_scores)
