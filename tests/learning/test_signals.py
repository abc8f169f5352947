"""Light models that run apart from their meta-model, and exchange only signals with it."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cisa.algorithms.contract import Context
from cisa.algorithms.model.algorithm import ModelOptions, TrainedModel
from cisa.algorithms.model.signal_source import SignalSource, load_signal_codec
from cisa.bus.wire import decode_state, encode_state
from cisa.cluster.nats.schema import MAX_TIME, SignalBatch
from cisa.config import Config
from cisa.daemon.state.validation import CHECKS
from cisa.errors import CisaError
from cisa.records import DAY, concatenate_rows
from tests.learning.scenarios import generate_attack_traffic
from tests.mining.scenarios import build_events

pytest.importorskip("nats")
lazy from cisa.cluster.sensor.signal_sender import SignalSender
lazy from cisa.cluster.worker.signal_receiver import observe_batch


def load_codec(path):
    return load_signal_codec(Config(algorithms={"model": {"file": str(path), "on_sensors": True}}))


def create_algorithm(site):
    return TrainedModel(ModelOptions(str(site / "light")), Context([], DAY, 1, 1 << 20))


def build_batch(codec, signals):
    return SignalBatch("sensor/input", "session", 1, 0, codec.checksum, codec.encode_signals(signals))


@pytest.fixture(scope="module")
def events():
    return build_events(generate_attack_traffic(2, victim="10.3.0.99", scanner="203.0.113.77"))


@pytest.fixture(scope="module")
def codec(site):
    return load_codec(site / "light")


@pytest.fixture(scope="module")
def signals(codec, events):
    source = SignalSource(codec, Config().answer_seconds)
    for batch in events:
        source.add_events(batch)
    return concatenate_rows(list(source.iter_signals(MAX_TIME)))


def test_signals_give_the_findings_of_the_connections_in_a_fraction_of_the_bytes(
    site, events, codec, signals
):
    central = create_algorithm(site)
    for batch in events:
        central.observe(batch.outcome_events)
        central.observe_ends(batch.end_events)
    expected = central.review(0, final=True)
    assert {finding.subject for finding in expected} >= {"10.3.0.99", "203.0.113.77"}

    receiver = create_algorithm(site)
    message = build_batch(codec, signals)
    assert observe_batch(receiver, message) is None
    assert receiver.review(0, final=True) == expected
    connection_count = sum(len(batch.end_events) for batch in events)
    assert receiver.monitor()["signals"] == len(signals) < 0.7 * connection_count
    assert len(message.signals) < 16 * len(signals)


def test_restarted_sender_sends_the_signals_of_its_pending_events(codec, events, signals):
    def create_sender(batches):
        member = SimpleNamespace(name="sensor", lost=Counter())
        outbox = SimpleNamespace(is_full=False, enqueue_batch=batches.append)
        sender = SignalSender(member, outbox, SignalSource(codec, 3600))
        sender.add_input("input", supports_backpressure=False)
        return sender

    sent_batches = []
    first_sender = create_sender(sent_batches)
    for batch in events:
        first_sender.publish_batch(batch, 0, 0, 0)
    first_sender.send_all()
    assert not sent_batches
    saved = decode_state(encode_state(first_sender.get_pending_events()))
    CHECKS["pending_events"](saved)

    second_sender = create_sender(sent_batches)
    second_sender.restore_pending_events(saved)
    second_sender.publish_tick(0, MAX_TIME)
    second_sender.send_all()
    assert sum(batch.item_count for batch in sent_batches) == len(signals)


def test_signals_of_another_model_are_rejected(site, codec, signals):
    message = build_batch(codec, signals)
    message.model_checksum += 1
    assert "another model file" in observe_batch(create_algorithm(site), message)


def test_signal_with_an_invalid_time_is_dropped_alone(site, codec, signals):
    modified = signals[:10].copy()
    modified["time"][3] = MAX_TIME + 1
    algorithm = create_algorithm(site)
    assert "1 signals with an invalid time" in observe_batch(algorithm, build_batch(codec, modified))
    assert algorithm.monitor()["signals"] == 9


def test_too_many_signals_are_rejected(codec, signals):
    with pytest.raises(ValueError, match="expected 1 to 2048 signals"):
        codec.decode_signals(codec.encode_signals(np.repeat(signals[:1], 2049)))


@given(offset=st.integers(0, 10_000), value=st.integers(0, 255))
def test_signal_with_any_byte_is_classified_or_rejected(codec, signals, offset, value):
    modified = signals[:1].copy()
    modified.view(np.uint8)[offset % modified.itemsize] = value
    try:
        decoded = codec.decode_signals(codec.encode_signals(modified))
    except ValueError as error:
        assert "lacks class" in str(error) or "outcome" in str(error)
    else:
        _, predictions = codec.classify_signals(decoded)
        assert codec.ensemble.format_rule(predictions.rule[0])


def test_model_without_light_models_cannot_run_on_sensors(site):
    with pytest.raises(CisaError, match="only light models can run on sensors"):
        load_codec(site / "model")
