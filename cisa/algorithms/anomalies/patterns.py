"""The algorithm for pattern deviation. It keeps a connection history, which the episode features need."""

from collections.abc import Iterator
from typing import Any

from cisa.algorithms.anomalies.alarms import AnomalyOptions
from cisa.algorithms.anomalies.algorithm import AnomalyAlgorithm
from cisa.algorithms.contract import Attention, Context, Finding
from cisa.features.connections.catalogue import ConnectionFeatures
from cisa.features.connections.timeline_streams import TimelineStreams
from cisa.learning.anomalies.episode_deviation import RUN_LENGTH_DEFINITIONS, compute_run_lengths
from cisa.learning.anomalies.patterns import PatternProfile
from cisa.learning.anomalies.profile import Examples
from cisa.records import Records


class PatternAnomalies(AnomalyAlgorithm):
    """Reports a connection that breaks the association rules or the episodes of normal traffic."""

    name = "pattern_anomalies"
    profile_tag = "patterns"
    events = "both"

    def __init__(self, options: AnomalyOptions, context: Context) -> None:
        super().__init__(options, context)
        self._streams = TimelineStreams(RUN_LENGTH_DEFINITIONS, context.answer_seconds)

    def observe(self, connections: Records) -> list[Attention]:
        self._streams.add_outcome_events(connections)
        return self._score_batches(self._streams.iter_ready_batches()) if self._streams.is_full else []

    def observe_ends(self, connections: Records) -> list[Attention]:
        self._streams.add_end_events(connections)
        return self._score_batches(self._streams.iter_ready_batches())

    def review(self, now: int, final: bool) -> list[Finding | Attention]:
        boosts = self._score_batches(
            self._streams.iter_ready_batches(now, self.context.tick_input_id, final=final)
        )
        return [*boosts, *super().review(now - self._streams.reorder_delay, final)]

    def save(self) -> Any:
        return {**self._streams.save_state(), "alarms": super().save()}

    def load(self, state: Any) -> None:
        self._streams.restore_state(state)
        super().load(state["alarms"])

    def _score_batches(self, batches: Iterator[ConnectionFeatures]) -> list[Attention]:
        assert isinstance(self._profile, PatternProfile)
        boosts = []
        for batch in batches:
            result = self._profile.score_with_run_lengths(Examples(batch.records), compute_run_lengths(batch))
            boosts += self._record_scores(batch.records, result)
        return boosts


class PacketAnomalies(PatternAnomalies):
    """Reports a connection that breaks the patterns of normal connections or of their packets."""

    name = "packet_anomalies"
    profile_tag = "packets"
