"""The algorithm that runs a model file. A reload rereads the model and the costs, and keeps the windows."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from cisa.algorithms.contract import Algorithm, Context, Finding, Section
from cisa.algorithms.model.aggregator import (
    DetectionAggregator,
    build_connection_frame,
    compute_outcome_flags,
)
from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE, BasicFeature, ConnectionFeatures
from cisa.features.connections.columns import Level
from cisa.features.connections.constructed import FeatureConstructor
from cisa.features.connections.history import ConnectionHistory
from cisa.features.connections.services import SERVICES, get_service_codes
from cisa.features.connections.timeline_streams import TimelineStreams
from cisa.learning.light.ensemble import create_detector
from cisa.learning.light.signals import SignalCodec
from cisa.learning.model.costs import NORMAL, format_names, read_costs
from cisa.learning.model.detector import Detector, Predictions
from cisa.learning.model.schema import Model, load_model
from cisa.records import ICMP, ICMPV6, NO_EVIDENCE, RECORD, TCP, UDP, Array, Records, take_rows

log = logging.getLogger(__name__)

# The highest feature level to compute, indexed by degradation level. Only window features are expensive.
MAX_FEATURE_LEVELS = (Level.WINDOW,) * 2 + (Level.CONNECTION,) * 4
# The confidence required of a prediction that lacked features. Without it, a flood that overloads the
# daemon would cause false detections of all other sources.
MIN_PARTIAL_CONFIDENCE = 0.9
_ECHO_REQUEST = 8
_ECHO_REQUEST_V6 = 128


class ModelOptions(Section, frozen=True):
    file: str
    costs: str | None = None  # a file of overrides for the costs that the model was trained with
    on_sensors: bool = False  # whether a cluster's sensor runs the light models, and sends only their signals


def is_initiated_by_source(records: Records) -> Array:
    """Return a mask that is false for backscatter, replies and late packets, which `src` did not initiate.

    Otherwise a victim would be reported as a source for the errors with which it answers an attack.
    """
    protocols = records["proto"]
    start_was_not_seen = (protocols == TCP) | (records["src_packets"] == 0)
    is_icmp_reply = (protocols == ICMP) & (records["src_port"] != _ECHO_REQUEST)
    is_icmp_reply |= (protocols == ICMPV6) & (records["src_port"] != _ECHO_REQUEST_V6)
    is_udp_reply = (protocols == UDP) & (records["src_port"] < records["dst_port"])
    is_reply = start_was_not_seen | is_icmp_reply | is_udp_reply
    return np.asarray((records["marks"] & NO_EVIDENCE == 0) | ~is_reply)


def warm_up_detector(detector: Detector, model: Model) -> None:
    """Compile the kernels, and raise `CisaError` unless traffic provides each feature of `model`."""
    model.require_features([*CATALOGUE, *model.constructed], "traffic")
    records = np.zeros(1, RECORD)
    history = ConnectionHistory()
    history.append_records(records)
    constructor = FeatureConstructor(model.constructed, history)
    detector.validate_source(constructor.extend_batch(ConnectionFeatures(records, history)))


class TrainedModel(Algorithm):
    """Classifies each connection with a model that `cisa train` made."""

    name = "model"
    events = "both"
    optional = False  # Skipped batches would corrupt the window features, so it drops features under load.
    Options = ModelOptions

    def __init__(self, options: ModelOptions, context: Context) -> None:
        super().__init__(options, context)
        model = load_model(Path(options.file))
        self._model = model
        costs = read_costs(Path(options.costs) if options.costs else None, model.costs)
        self._costs = costs
        try:
            self._detector = create_detector(model, costs)
            warm_up_detector(self._detector, model)
        except CisaError as error:
            raise CisaError(f"{options.file}: {error}") from None
        self.reports = [class_name for class_name in model.classes if class_name != NORMAL]
        self._damage_costs = np.array(
            [[costs.get_damage(class_name, service) for class_name in model.classes] for service in SERVICES]
        )
        self._streams = TimelineStreams(model.constructed, context.answer_seconds)
        self._aggregator = DetectionAggregator(costs.challenge, context.window)
        self._format_rule = functools.cache(self._detector.format_rule)
        self._class_counts = np.zeros(len(model.classes), np.int64)
        self._level_counts = np.zeros(len(Level) + 1, np.int64)
        self._partial_count = 0
        self._signal_count = 0
        self._total_feature_cost = 0.0
        self._absent_features: list[str] | None = None  # None until the first batch

    def observe(self, connections: Records) -> list[Finding]:
        self._streams.add_outcome_events(connections)
        if self._streams.is_full:
            self._classify_batches(self._streams.iter_ready_batches())
        return []

    def observe_ends(self, connections: Records) -> list[Finding]:
        self._streams.add_end_events(connections)
        self._classify_batches(self._streams.iter_ready_batches())
        return []

    @functools.cached_property
    def signal_codec(self) -> SignalCodec:
        """The codec of sensors' signals. Reading it raises `CisaError` if the model cannot run on sensors."""
        return SignalCodec(self._model, self._costs)

    def observe_signals(self, signals: Records) -> None:
        """Run the meta-model on `signals`, which `signal_codec` decoded."""
        records, predictions = self.signal_codec.classify_signals(signals)
        self._signal_count += len(signals)
        rows = np.flatnonzero(predictions.decision > 0)
        if len(rows):
            detections = self._build_detections(take_rows(records, rows), predictions, rows, Level.WINDOW)
            self._aggregator.add_detections(detections)

    def review(self, now: int, final: bool) -> list[Finding]:
        self._classify_batches(self._streams.iter_ready_batches(now, self.context.tick_input_id, final=final))
        return self._aggregator.collect_findings(now - self._streams.reorder_delay, final)

    def monitor(self) -> dict[str, Any]:
        connection_count = int(self._class_counts.sum())
        return {
            "file": self.options.file,
            "connections": connection_count,
            "signals": self._signal_count,
            "partial": self._partial_count,
            "hits_left_out": self._aggregator.dropped_count,
            "feature_cost": round(self._total_feature_cost / max(connection_count, 1), 2),
            "deepest_level": int(MAX_FEATURE_LEVELS[self.context.pressure]),
            "absent_features": ", ".join(self._absent_features or ()),
            "classes": [
                {"class": name, "connections": count}
                for name, count in zip(self._model.classes, self._class_counts.tolist(), strict=True)
            ],
            "levels": [
                {"level": int(level), "connections": int(self._level_counts[level])} for level in Level
            ],
        }

    def save(self) -> Any:
        return {**self._streams.save_state(), "blame": self._aggregator.get_state()}

    def load(self, state: Any) -> None:
        self._streams.restore_state(state)
        self._aggregator.restore_state(state["blame"])

    def _classify_batches(self, batches: Iterator[ConnectionFeatures]) -> None:
        for batch in batches:
            if self._absent_features is None:
                self._detect_absent_features(batch)
            max_level = MAX_FEATURE_LEVELS[self.context.pressure]
            predictions = self._detector.predict(batch, max_level)
            is_partial = predictions.level > max_level
            computed_levels = np.minimum(predictions.level, max_level)
            self._class_counts += np.bincount(predictions.decision, minlength=len(self._class_counts))
            self._level_counts += np.bincount(computed_levels, minlength=len(Level) + 1)
            self._partial_count += int(is_partial.sum())
            self._total_feature_cost += float(predictions.cost.sum())

            is_attack = predictions.decision > 0
            is_confident = ~is_partial | (predictions.confidence >= MIN_PARTIAL_CONFIDENCE)
            rows = np.flatnonzero(is_attack & is_confident & is_initiated_by_source(batch.records))
            if len(rows):
                detections = self._build_detections(
                    take_rows(batch.records, rows), predictions, rows, max_level
                )
                self._aggregator.add_detections(detections)

    def _build_detections(
        self, records: Records, predictions: Predictions, rows: Array, max_level: int
    ) -> pl.DataFrame:
        """Build a detection for each of `records`, whose indices in `predictions` are `rows`."""
        rule_ids, rule_indices = np.unique(predictions.rule[rows], return_inverse=True)
        rule_texts = pl.Series([self._format_rule(rule_id) for rule_id in rule_ids.tolist()])
        return build_connection_frame(records).with_columns(
            label=pl.Series(self._model.classes).gather(predictions.decision[rows]),
            rule=rule_texts.gather(rule_indices),
            confidence=predictions.confidence[rows],
            level=np.minimum(predictions.level[rows], int(max_level)),
            damage=(predictions.probabilities[rows] * self._damage_costs[get_service_codes(records)]).sum(
                axis=1
            ),
            **compute_outcome_flags(records),
        )

    def _detect_absent_features(self, batch: ConnectionFeatures) -> None:
        """Log the basic features that the model needs and that are NaN in all of `batch`.

        A log's format is detected from its content, so this cannot be checked when the model is loaded.
        """
        rows = np.arange(len(batch))
        basic_features = sorted(
            name
            for name in self._model.get_required_features()
            if isinstance(CATALOGUE.get(name), BasicFeature)
        )
        self._absent_features = [
            name for name in basic_features if np.isnan(batch.fetch_column(name, rows).values).all()
        ]
        if self._absent_features:
            log.warning(
                "the input lacks %s; the model decides without them", format_names(self._absent_features)
            )
