"""While the clock of an incident's own sender lags or is unknown, other clocks must not close it."""

import time

import numpy as np
import pytest

from cisa.actors.publisher import InputBacklogs, Publisher
from cisa.bus.local import Bus
from cisa.bus.messages import Finding, InputClocks
from cisa.config import Config
from cisa.incidents.tracker import IncidentSettings, IncidentTracker
from cisa.inputs.table.flows import Events
from cisa.records import DAY, HOUR, RECORD, SECOND
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.outputs.factories import build_finding, build_incident


# An input's clock is the minimum of its last timestamps, so its newest evidence is ahead of it.
@pytest.mark.parametrize("clock_lag", [0, SECOND])
def test_an_incident_newer_than_the_last_tick_stays_open_until_its_own_clock_passes(clock_lag):
    bus = Bus()
    tracker = IncidentTracker(bus, IncidentSettings.from_config(Config()))
    publisher = Publisher(bus, DAY)
    now = 20_000 * DAY + 3 * HOUR
    records = np.zeros(1, RECORD)
    records["time"] = now
    list(publisher.publish_batch(Events(records, records[:0]), 0, now - clock_lag))
    assert publisher.clocks[0] == now - 3 * HOUR
    bus.publish(
        Finding(subject="192.0.2.1", label="odd", reason="", confidence=1, first_seen=now, last_seen=now)
    )

    def count_open_after_tick(input_id, tick_time):
        publisher.publish_tick(input_id, tick_time)
        bus.publish(InputBacklogs(publisher.get_backlogs()))
        bus.publish(InputClocks(tuple(publisher.clocks.values())))
        bus.deliver_messages()
        return sum(tracker.open_counts.values())

    assert count_open_after_tick(1, now + 12 * HOUR) == 1
    assert count_open_after_tick(0, now) == 1
    assert count_open_after_tick(0, now + 2 * HOUR) == 0


def restore_tracker(stored_seconds_ago):
    """Return a tracker with one open incident that was restored."""
    tracker = IncidentTracker(Bus(), IncidentSettings.from_config(Config()))
    tracker.restore_incidents([build_incident("restored")], time.time() - stored_seconds_ago)
    return tracker


def is_restored_open(tracker, *clock_seconds):
    tracker.expire_incidents((BASE_TIME_SECONDS + seconds) * SECOND for seconds in clock_seconds)
    return next(incident.is_open for incident in tracker if incident.id == "restored")


def test_a_restored_incident_is_not_closed_by_the_only_known_clock_if_that_is_far_ahead():
    tracker = restore_tracker(stored_seconds_ago=10)
    tracker.record_finding(build_finding("192.0.2.1", offset_seconds=12 * 3600))
    tracker.record_finding(
        build_finding("192.0.2.2", offset_seconds=-1)
    )  # its own input, which is read again
    assert is_restored_open(tracker, 12 * 3600)
    tracker.record_finding(build_finding("192.0.2.3", offset_seconds=100))
    assert is_restored_open(tracker, 100, 12 * 3600)
    assert not is_restored_open(tracker, 3700, 12 * 3600)


def test_a_restored_incident_closes_without_its_clock_after_an_idle_timeout_of_wall_time():
    tracker = restore_tracker(stored_seconds_ago=3601)
    assert not is_restored_open(tracker, 12 * 3600)
