"""Algorithms that score each connection with an anomaly model when it ends. A reload rereads the file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from cisa.algorithms.anomalies.alarms import ANOMALY_LABEL, AlarmTracker, AnomalyOptions
from cisa.algorithms.contract import Algorithm, Attention, Context, Finding
from cisa.errors import CisaError
from cisa.inputs.table.flows import MAX_END_EVENT_DELAY_MICROSECONDS
from cisa.learning.anomalies.model import PROFILE_CLASSES, load_anomaly_model
from cisa.learning.anomalies.profile import Examples, ScoreResult
from cisa.records import RECORD, SECOND, Records, RecordType

PACKET_SHEDDING_LEVEL = 3  # the lowest `Context.pressure` at which established connections lose packets
_MAX_REVIEW_INTERVAL = 10 * SECOND


class AnomalyAlgorithm(Algorithm):
    """Base class of the algorithms that run an anomaly model whose profile is tagged `profile_tag`."""

    profile_tag: ClassVar[str]
    key = "source"
    events: Literal["early", "end", "both"] | None = "end"
    reports = (ANOMALY_LABEL,)
    Options = AnomalyOptions

    def __init__(self, options: AnomalyOptions, context: Context) -> None:
        super().__init__(options, context)
        model = load_anomaly_model(Path(options.file))
        self._profile = model.profile
        try:
            if type(model.profile) is not PROFILE_CLASSES[self.profile_tag]:
                raise CisaError(
                    f"not a model of {self.profile_tag}; `cisa train --anomaly {self.profile_tag}` makes one"
                )
            # Compile the kernels now, and reject a model that was not trained on traffic.
            self._profile.score_examples(Examples(np.zeros(1, RECORD)))
        except CisaError as error:
            raise CisaError(f"{options.file}: {error}") from None
        self._alarms = AlarmTracker(model.calibration, options.false_alarms, context.window)
        # A connection that started within this closed interval may have lost packets to load shedding.
        self._shedding_interval = (0, 0)

    def observe(self, connections: Records) -> list[Attention]:
        if not len(connections):
            return []
        return self._record_scores(connections, self._profile.score_examples(Examples(connections)))

    def _record_scores(self, connections: Records, result: ScoreResult) -> list[Attention]:
        """Pass `result` to the alarm tracker, without the scores of connections that may lack packets."""
        start_times = connections["time"]
        shedding_start, shedding_end = self._shedding_interval
        started_while_shedding = (shedding_start <= start_times) & (start_times <= shedding_end)
        may_be_incomplete = started_while_shedding | (self.context.pressure >= PACKET_SHEDDING_LEVEL)
        result.scores[may_be_incomplete & (connections["form"] == RecordType.PACKET)] = np.nan
        return self._alarms.add_scores(connections, result.scores, result.explain)

    def review(self, now: int, final: bool) -> Sequence[Finding | Attention]:
        if self.context.pressure >= PACKET_SHEDDING_LEVEL:
            self._shedding_interval = (now - MAX_END_EVENT_DELAY_MICROSECONDS, now + _MAX_REVIEW_INTERVAL)
        return self._alarms.collect_findings(now, final)

    def monitor(self) -> dict[str, Any]:
        return {"file": self.options.file} | self._alarms.get_summary()

    def save(self) -> Any:
        return self._alarms.get_state()

    def load(self, state: Any) -> None:
        self._alarms.restore_state(state)


class ServiceAnomalies(AnomalyAlgorithm):
    """Reports a connection that is atypical for its service and its group of hosts."""

    name = "service_anomalies"
    profile_tag = "services"


class NetworkAnomalies(AnomalyAlgorithm):
    """Reports a connection by a meta-model over the service models of all groups of hosts."""

    name = "network_anomalies"
    profile_tag = "network"


class SequenceAnomalies(AnomalyAlgorithm):
    """Reports a connection whose first packets are an unlikely sequence."""

    name = "sequence_anomalies"
    profile_tag = "sequences"
