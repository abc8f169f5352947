"""The start time of a finding is part of the incident's id, so it must not vary by rounding."""

import numpy as np

from cisa.actors.findings import compute_start_time
from cisa.records import DAY, HOUR, SECOND

FIRST_SEEN = 20_000 * DAY


def test_start_time_does_not_depend_on_the_time_of_classification():
    for span in np.random.default_rng(0).integers(0, DAY, 1000).tolist():
        span_seconds = round(float(np.float32(span / SECOND)), 6)
        assert compute_start_time(FIRST_SEEN, FIRST_SEEN + span, span_seconds) == FIRST_SEEN


def test_start_time_follows_a_window_that_has_moved():
    assert compute_start_time(FIRST_SEEN, FIRST_SEEN + 3 * DAY, 3600) == FIRST_SEEN + 3 * DAY - HOUR
