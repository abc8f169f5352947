"""The `curiosity` algorithm: a curious agent that reports sustained new behaviour in live connections."""

from collections import deque
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from cisa.addresses import format_address, is_in_networks
from cisa.algorithms.contract import Algorithm, Attention, Context, Finding, Section
from cisa.algorithms.curiosity.agents import get_agent_parameters
from cisa.algorithms.curiosity.encoding import FEATURE_COLUMNS, OBSERVATION_WIDTH, encode_networks
from cisa.algorithms.curiosity.episodes import (
    MAX_STEADY_NOVELTY_RATE,
    MINUTE,
    Thresholds,
    create_detector_state,
    process_until_trigger,
)
from cisa.algorithms.curiosity.layers import AgentParameters, Clustering, Curiosity, create_agent_state
from cisa.algorithms.formatting import format_count, format_duration
from cisa.records import HOUR, PROTOCOL_NAMES, SCTP, SECOND, TCP, UDP, Array, Outcome, Records, Row

STATE_VERSION = 1
MAX_CENTROIDS = 256
RADIUS = 1.0
SART_RADIUS = 0.2
# In presentations. At 100 connection types a minute this is over a month, so weekly jobs stay habituated.
RECOVERY_TAU = 5e6
# Default thresholds, just below the score of a first occurrence.
MIN_NOVELTY_SCORE = 0.9
MIN_INTEREST_SCORE = 0.1
MAX_LISTED_NOVELTIES = 100
MIN_SQUARED_RESIDUAL = 0.5  # at which a finding lists a feature as new


class CuriosityOptions(Section, frozen=True):
    incidents: bool = False  # ordinary hosts do new things too often for that to be the default
    agent: str = "kmeans-n"
    on_events: bool = False
    wait_for_end: bool = False  # observe end events, which carry the final byte counts
    floor: Annotated[float, Meta(gt=0, le=1000)] | None = None  # the minimum score
    connections: Annotated[int, Meta(ge=1, le=1_000_000)] = 10
    warm_up_minutes: Annotated[float, Meta(ge=0, le=1e6)] = 60
    alerts_per_hour: Annotated[float, Meta(ge=0.001, le=1000)] = 1

    def __post_init__(self) -> None:
        get_agent_parameters(self.agent)  # validates the name


class Curious(Algorithm):
    """Reports a source that sustains a new type of connection on a network that has been steady."""

    name = "curiosity"
    reports = ("novelty",)
    Options = CuriosityOptions

    def __init__(self, options: CuriosityOptions, context: Context) -> None:
        super().__init__(options, context)
        self.events = "end" if options.wait_for_end else "early"
        self._parameters = _build_live_parameters(options)
        is_interest = self._parameters.curiosity == Curiosity.INTEREST
        default_min_score = MIN_INTEREST_SCORE if is_interest else MIN_NOVELTY_SCORE
        self._thresholds = Thresholds(
            min_score=float(options.floor or default_min_score),
            warm_up_duration=int(options.warm_up_minutes * MINUTE),
            min_connections=options.connections,
        )
        self._home_networks = encode_networks(context.home_networks)
        self._agent = create_agent_state(self._parameters, OBSERVATION_WIDTH)
        self._detector = create_detector_state(self._parameters)
        self._counters = self._detector.counters[0]
        # A sliding-window rate limit of `max_burst` alerts per period: for example 2 per hour, or 1 per
        # 4 hours if `alerts_per_hour` is 0.25.
        max_burst = max(1, int(options.alerts_per_hour))
        self._alert_times: deque[int] = deque(maxlen=max_burst)
        self._rate_limit_period = max(1, max_burst / options.alerts_per_hour) * HOUR
        self._input_id = 0  # of the last batch
        self._input_offsets: dict[int, int] = {}  # by input ID: its latest timestamp minus the traffic clock
        self._alert_counts = {"alerts": 0, "over_budget": 0}
        self._novelties: deque[dict[str, Any]] = deque(maxlen=MAX_LISTED_NOVELTIES)  # newest first

    def observe(self, connections: Records) -> Iterator[Finding | Attention]:
        if len(connections) and connections["input"][0] != self._input_id:
            self._switch_input(int(connections["input"][0]), int(connections["time"][0]))
        while len(connections):
            index, centroid, bucket = process_until_trigger(
                self._parameters,
                self._thresholds,
                self._agent,
                self._detector,
                self._home_networks,
                connections,
            )
            if index < 0:
                return
            if self._try_consume_alert_budget():
                episode = self._detector.episodes[centroid]
                source = self._detector.source_counts[bucket]
                finding = self._build_finding(connections[index], episode, source)
                self._novelties.appendleft(
                    {"source": finding.subject, "time": finding.last_seen, "reason": finding.reason}
                )
                yield finding if self.options.incidents else Attention(connections[index : index + 1].copy())
            connections = connections[index + 1 :]

    def monitor(self) -> dict[str, Any]:
        if self._counters["clock"] < self._thresholds.warm_up_duration:
            state = "warming up"
        elif self._counters["unrest"] <= MAX_STEADY_NOVELTY_RATE:
            state = "watching"
        else:
            state = "unsettled"
        return {
            "agent": self.options.agent,
            "state": state,
            "connections": int(self._counters["connections"]),
            "curious": int(self._counters["curious"]),
            "centres": int(self._agent.centroid_count[0]),
            **self._alert_counts,
            "novelties": list(self._novelties),
        }

    def save(self) -> Any:
        return {
            "made_by": self._get_signature(),
            "tables": [table.copy() for table in self._get_tables()],
            "last_alerts": list(self._alert_times),
            "counts": dict(self._alert_counts),
            "novelties": list(self._novelties),
        }

    def load(self, state: Any) -> None:
        """Restore `state`. State saved with other parameters is ignored, so the warm-up starts again."""
        if state["made_by"] != self._get_signature():
            return
        for index, (table, saved) in enumerate(zip(self._get_tables(), state["tables"], strict=True)):
            if (saved.dtype, saved.shape) != (table.dtype, table.shape):
                raise ValueError(
                    f"tables[{index}] must have dtype {table.dtype} and shape {table.shape}, "
                    f"got {saved.dtype} and {saved.shape}"
                )
            table[:] = saved
        self._validate_centroid_indices()
        self._alert_times.extend(map(int, state["last_alerts"]))
        self._alert_counts = {name: int(state["counts"][name]) for name in self._alert_counts}
        self._novelties.extend(map(dict, state.get("novelties", ())))  # not in version 1

    def _validate_centroid_indices(self) -> None:
        """Reject restored indices that are out of range, because the kernels do not check bounds."""
        max_centroids = self._parameters.max_centroids
        centroid_count = self._agent.centroid_count[0]
        if not 0 <= centroid_count <= max_centroids:
            raise ValueError(f"centroid_count must be in [0, {max_centroids}], got {centroid_count}")
        indices = self._detector.type_cache["centre"]
        if indices.min() < 0 or indices.max() >= max_centroids:
            raise ValueError(
                f"centroid indices must be in [0, {max_centroids}), got [{indices.min()}, {indices.max()}]"
            )

    def _switch_input(self, input_id: int, first_time: int) -> None:
        """Continue the traffic clock by the timestamps of another input, whose clock may differ."""
        clock = int(self._counters["clock"])
        if self._counters["connections"]:
            self._input_offsets[self._input_id] = int(self._counters["latest"]) - clock
        self._counters["latest"] = clock + self._input_offsets.get(input_id, first_time - clock)
        self._input_id = input_id

    def _get_tables(self) -> list[Array]:
        return [*self._agent, *self._detector]

    def _get_signature(self) -> list[Any]:
        """Return the settings that saved state depends on."""
        return [STATE_VERSION, *self._parameters, self.events, *map(str, self.context.home_networks)]

    def _try_consume_alert_budget(self) -> bool:
        """Count a triggered episode, and return whether the rate limit allows an alert for it."""
        now = int(self._counters["clock"])
        alert_times = self._alert_times
        if len(alert_times) == alert_times.maxlen and now - alert_times[0] < self._rate_limit_period:
            self._alert_counts["over_budget"] += 1
            return False
        alert_times.append(now)
        self._alert_counts["alerts"] += 1
        return True

    def _build_finding(self, record: Row, episode: Row, source: Row) -> Finding:
        proto = PROTOCOL_NAMES.get(int(record["proto"]), str(record["proto"]))
        port = int(record["dst_port"]) if record["proto"] in (TCP, UDP, SCTP) else None
        observed = {
            "service": proto if port is None else f"{port}/{proto}",
            "direction": f"{self._get_zone(record, 'src')} to {self._get_zone(record, 'dst')}",
            "bytes_sent": int(record["src_bytes"]),
            "bytes_received": int(record["dst_bytes"]),
        }
        new_features = _find_new_features(episode["gaps"])
        score = float(episode["score"])
        threshold = self._thresholds.min_score
        connection_count = int(source["connections"])
        first_seen, last_seen = sorted((int(source["first_seen"]), int(record["time"])))
        target = format_address(int(record["dst_hi"]), int(record["dst_lo"]))
        duration_text = format_duration((last_seen - first_seen) / SECOND)
        feature_text = ", ".join(f"{name.replace('_', ' ')} {observed[name]}" for name in new_features)
        reason = (
            f"{format_count(connection_count, 'connection')} in {duration_text}, the last to {target}, "
            f"of a kind new to this network: {feature_text} (curiosity {score:.2f}, threshold {threshold:g})."
        )
        return Finding(
            subject=format_address(int(record["src_hi"]), int(record["src_lo"])),
            label="novelty",
            confidence=0.5,  # the behaviour is certainly new, but the agent cannot tell whether it is hostile
            severity="low",
            reason=reason,
            first_seen=first_seen,
            last_seen=last_seen,
            features={
                "attempts": connection_count,
                "score": round(score, 6),
                "threshold": threshold,
                "new_features": new_features,
                **observed,
            },
            reached=int(record["outcome"]) in (Outcome.ACCEPTED, Outcome.PERMITTED),
            dest_ip=target,
            src_port=int(record["src_port"]) or None,
            dest_port=port,
            proto=proto,
        )

    def _get_zone(self, record: Row, endpoint: str) -> str:
        """Return "inside" or "outside" for `endpoint`, which is "src" or "dst"."""
        hi = np.array([record[f"{endpoint}_hi"]])
        lo = np.array([record[f"{endpoint}_lo"]])
        return "inside" if is_in_networks(self.context.home_networks, hi, lo)[0] else "outside"


def _build_live_parameters(options: CuriosityOptions) -> AgentParameters:
    parameters = get_agent_parameters(options.agent, on_events=options.on_events)
    radius = SART_RADIUS if parameters.clustering == Clustering.SART else RADIUS
    return parameters._replace(max_centroids=MAX_CENTROIDS, radius=radius, recovery_tau=RECOVERY_TAU)


def _find_new_features(residuals: Array) -> list[str]:
    """Return the features that differ from the nearest centroid.

    If none differs, the novelty of a known service has recovered during its absence, so name the service.
    """
    new_features = [
        name
        for name, columns in FEATURE_COLUMNS.items()
        if float(np.square(residuals[columns]).sum()) >= MIN_SQUARED_RESIDUAL
    ]
    return new_features or ["service"]
