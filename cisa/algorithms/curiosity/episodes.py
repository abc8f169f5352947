"""Reduction of high-scoring connections to the few episodes that justify an alert.

- A connection type is presented to the agent at most once a minute. The agent therefore habituates to
  sustained behaviour, not to a burst, and most connections cost one table look-up.
- A score at or above the threshold opens an episode on the winning centroid, if the novelty rate is low.
- An episode triggers when one source has sustained the new behaviour. It triggers at most once.
"""

from typing import NamedTuple

import numpy as np

from cisa.algorithms.curiosity.encoding import (
    OBSERVATION_WIDTH,
    ConnectionType,
    compute_fingerprint,
    could_carry_data,
    encode_service,
    fill_observation,
    get_connection_type,
)
from cisa.algorithms.curiosity.layers import AgentParameters, AgentState, present_observation
from cisa.compiled.kernels import inline, kernel
from cisa.features.sketches import hash_pair
from cisa.records import DAY, HOUR, SECOND, Array, Outcome, Records, Row

BUCKET_COUNT = 4096  # of each direct-mapped table; a collision replaces the existing entry
MINUTE = 60 * SECOND
MAX_CLOCK_STEP = 10 * MINUTE  # so that an outage or a corrupt timestamp cannot end the warm-up
MAX_EPISODE_DURATION = HOUR
MIN_EPISODE_DURATION = 5 * SECOND  # longer than a page load, or than detecting a half-open handshake
MAX_EPISODE_TO_SOURCE_RATIO = 50  # a source with under 1/50 of an episode's connections may be spoofed

# Novelty is not significant on a network where it is frequent. A leaky bucket measures its rate: each
# novel connection adds `NOVELTY_INCREMENT`, and every connection subtracts 1.
NOVELTY_INCREMENT = 100
MAX_STEADY_NOVELTY_RATE = 3 * NOVELTY_INCREMENT
MAX_NOVELTY_RATE = 5 * NOVELTY_INCREMENT

# Checkpoints store the field names of these four dtypes.
COUNTERS = np.dtype(
    [
        ("clock", "i8"),  # microseconds of traffic observed
        ("latest", "i8"),  # the timestamp that last advanced `clock`
        ("connections", "i8"),
        ("curious", "i8"),  # number of novel connections
        ("unrest", "i8"),  # the novelty rate
    ]
)
TYPE_CACHE_ENTRY = np.dtype(
    [
        ("fingerprint", "i8"),
        ("presented", "i8"),  # `clock` when the type was last presented to the agent
        ("centre", "i8"),  # index of the centroid that won then
    ]
)
SOURCE_COUNT = np.dtype([("fingerprint", "i8"), ("first_seen", "i8"), ("connections", "i8")])
EPISODE = np.dtype(
    [
        ("number", "i8"),  # the episode's identifier, or 0 once it is closed
        ("opened", "i8"),
        ("service", "i8"),
        ("connections", "i8"),
        ("half_open", "i8"),
        ("score", "f8"),
        ("gaps", "f4", OBSERVATION_WIDTH),  # `AgentState.residuals` when the episode opened
    ]
)


class Thresholds(NamedTuple):
    min_score: float
    warm_up_duration: int  # microseconds
    min_connections: int


class DetectorState(NamedTuple):
    """The detector's tables. Checkpoints store them in field order."""

    counters: Array
    type_cache: Array
    source_counts: Array
    episodes: Array  # indexed by centroid
    observation: Array  # scratch buffer


def create_detector_state(parameters: AgentParameters) -> DetectorState:
    counters = np.zeros(1, COUNTERS)
    counters["unrest"] = MAX_NOVELTY_RATE
    return DetectorState(
        counters=counters,
        type_cache=np.zeros(BUCKET_COUNT, TYPE_CACHE_ENTRY),
        source_counts=np.zeros(BUCKET_COUNT, SOURCE_COUNT),
        episodes=np.zeros(parameters.max_centroids, EPISODE),
        observation=np.zeros(OBSERVATION_WIDTH, np.float32),
    )


@inline
def _update_counters(counters: Row, time: int) -> None:
    """Count a connection at `time`: advance the clock and decay the novelty rate."""
    if time > counters.latest or time < counters.latest - DAY:
        if counters.connections:
            counters.clock += min(max(time - counters.latest, 0), MAX_CLOCK_STEP)
        counters.latest = time
    counters.connections += 1
    counters.unrest = max(counters.unrest - 1, 0)


@inline
def _is_episode_open(episode: Row, service: int, clock: int) -> bool:
    return bool(
        episode.number and episode.service == service and clock - episode.opened <= MAX_EPISODE_DURATION
    )


@inline
def _record_novelty(
    thresholds: Thresholds, agent: AgentState, counters: Row, episode: Row, service: int, score: float
) -> None:
    """Count a novel connection, and open `episode` if the warm-up is over and the novelty rate is low."""
    counters.curious += 1
    if counters.clock >= thresholds.warm_up_duration and counters.unrest <= MAX_STEADY_NOVELTY_RATE:
        episode.number = counters.curious
        episode.opened = counters.clock
        episode.service = service
        episode.score = score
        episode.connections = 0
        episode.half_open = 0
        for i in range(OBSERVATION_WIDTH):
            episode.gaps[i] = agent.residuals[i]
    counters.unrest = min(counters.unrest + NOVELTY_INCREMENT, MAX_NOVELTY_RATE)


@inline
def _assign_centroid(
    parameters: AgentParameters,
    thresholds: Thresholds,
    agent: AgentState,
    detector: DetectorState,
    connection_type: ConnectionType,
) -> int:
    """Return the centroid of `connection_type`. Present it to the agent unless that was done this minute."""
    counters = detector.counters[0]
    fingerprint = compute_fingerprint(connection_type)
    entry = detector.type_cache[fingerprint & (BUCKET_COUNT - 1)]
    if entry.fingerprint != fingerprint or counters.clock - entry.presented >= MINUTE:
        fill_observation(connection_type, detector.observation)
        score, centroid = present_observation(parameters, agent, detector.observation)
        entry.fingerprint = fingerprint
        entry.presented = counters.clock
        entry.centre = centroid
        episode = detector.episodes[centroid]
        service = connection_type.service
        if score >= thresholds.min_score and not _is_episode_open(episode, service, counters.clock):
            _record_novelty(thresholds, agent, counters, episode, service, score)
    return int(entry.centre)


@inline
def _count_half_open(home_networks: Array, detector: DetectorState, record: Row) -> None:
    fingerprint = compute_fingerprint(get_connection_type(home_networks, record))
    episode = detector.episodes[detector.type_cache[fingerprint & (BUCKET_COUNT - 1)].centre]
    if episode.service == encode_service(record):
        episode.half_open += 1


@inline
def _count_source_connection(detector: DetectorState, episode: Row, record: Row) -> int:
    """Count `record` for `episode` and for its source. Return the source's bucket in `source_counts`."""
    fingerprint = hash_pair(hash_pair(record.src_hi, record.src_lo), episode.number)
    bucket = fingerprint & (BUCKET_COUNT - 1)
    source = detector.source_counts[bucket]
    if source.fingerprint != fingerprint:
        source.fingerprint = fingerprint
        source.first_seen = record.time
        source.connections = 0
    source.connections += 1
    episode.connections += 1
    return bucket


@inline
def _should_trigger(thresholds: Thresholds, episode: Row, source: Row, time: int) -> bool:
    has_enough_connections = source.connections >= thresholds.min_connections
    is_sustained = thresholds.min_connections == 1 or time - source.first_seen >= MIN_EPISODE_DURATION
    is_major_source = source.connections * MAX_EPISODE_TO_SOURCE_RATIO >= episode.connections
    is_mostly_established = 4 * episode.half_open <= episode.connections
    return bool(has_enough_connections and is_sustained and is_major_source and is_mostly_established)


@kernel
def process_until_trigger(
    parameters: AgentParameters,
    thresholds: Thresholds,
    agent: AgentState,
    detector: DetectorState,
    home_networks: Array,
    records: Records,
) -> tuple[int, int, int]:
    """Process `records` up to the first one that triggers an episode.

    Return that record's index, its centroid and its source's bucket, or three times -1 if none triggers.
    """
    counters = detector.counters[0]
    for i in range(len(records)):
        record: Row = records[i]
        if record.outcome == Outcome.HALF_OPEN:
            _count_half_open(home_networks, detector, record)
        if not could_carry_data(home_networks, record):
            continue
        _update_counters(counters, record.time)
        connection_type = get_connection_type(home_networks, record)
        centroid = _assign_centroid(parameters, thresholds, agent, detector, connection_type)
        episode = detector.episodes[centroid]
        if _is_episode_open(episode, connection_type.service, counters.clock):
            bucket = _count_source_connection(detector, episode, record)
            if _should_trigger(thresholds, episode, detector.source_counts[bucket], record.time):
                episode.number = 0
                return i, centroid, bucket
    return -1, -1, -1
