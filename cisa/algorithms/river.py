"""Adapters that run any anomaly detector or clusterer of the river library. See docs/plugins.md."""

import bisect
import inspect
import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, field
from river import base

from cisa.algorithms.clusters.space import FEATURES
from cisa.algorithms.contract import Algorithm, Context, Opinion, Opinions, Section, Sources
from cisa.errors import CisaError
from cisa.records import Array

LEARNING, ORDINARY, ANOMALOUS = range(3)  # indices into `classes`
FRACTION_SUFFIXES = ("_share", "_per_attempt")  # features with these name suffixes lie in [0, 1]
MAX_FEATURE_VALUE = 1e6  # other features are scaled logarithmically, so that this value maps to 1
HISTORY_CAPACITY = 2000  # scores retained for the threshold, and rows retained for retraining after a restart
# The scores of identical rows drift, so the threshold exceeds the quantile by this fraction of the distance
# from the median to the quantile.
THRESHOLD_MARGIN = 0.02
MAX_SOURCES_UNDER_LOAD = 256  # per batch
PRIORITY = 0.1
NO_SLOT = -1  # for a row restored from a checkpoint, which belongs to no source


class RiverOptions(Section, frozen=True):
    features: Annotated[tuple[str, ...], Meta(min_length=1)] = FEATURES
    parameters: dict[str, Any] = field(default_factory=dict)


class DetectorOptions(RiverOptions, frozen=True):
    warm_up: Annotated[int, Meta(ge=1, le=1 << 30)] = 500
    quantile: Annotated[float, Meta(gt=0, le=1)] = 0.999
    threshold: float | None = None
    alert: bool = True


class _RiverAdapter(Algorithm):
    """Base class of the adapters.

    A river model takes microseconds per call, so it gets a source only when the attempt count has doubled.
    """

    model_class: ClassVar[Any]

    def __init__(self, options: Any, context: Context) -> None:
        super().__init__(options, context)
        self.features = options.features
        accepts_seed = "seed" in inspect.signature(self.model_class).parameters
        default_parameters = {"seed": 0} if accepts_seed else {}
        self._model = self.model_class(**(default_parameters | options.parameters))
        self._is_fraction = np.array([name.endswith(FRACTION_SUFFIXES) for name in options.features])
        # Per slot: the binary exponent of the attempt count when the source was last classified.
        self._attempt_exponents = np.zeros(context.slots, np.int8)
        self._recent_rows: deque[list[float]] = deque(maxlen=HISTORY_CAPACITY)
        self._learned_count = 0

    def judge(self, sources: Sources) -> Opinions:
        exponents = np.frexp(sources.identities["attempts"])[1]
        changed_indices = np.flatnonzero(exponents != self._attempt_exponents[sources.slots])
        if self.context.pressure:
            changed_indices = changed_indices[:MAX_SOURCES_UNDER_LOAD]
        self._attempt_exponents[sources.slots[changed_indices]] = exponents[changed_indices]
        labels = np.maximum(sources.previous["label"], 1) - 1
        details = sources.previous["detail"].copy()
        values = np.fmax(sources.matrix(self.options.features)[changed_indices], 0)
        log_values = np.log1p(values) / math.log(MAX_FEATURE_VALUE)
        scaled_rows = np.minimum(np.where(self._is_fraction, values, log_values), 1)
        for index, row in zip(changed_indices.tolist(), scaled_rows.tolist(), strict=True):
            labels[index], details[index] = self._process_row(row, int(sources.slots[index]))
        return Opinions(labels, confidence=0.5, priority=PRIORITY, detail=details)

    def _process_row(self, row: list[float], slot: int) -> tuple[int, float]:
        """Classify and learn the feature `row` of the source in `slot`. Return its label and detail."""
        raise NotImplementedError

    def _build_arguments(self, row: list[float]) -> tuple[Any, ...]:
        """Convert `row` to the arguments of the model's `learn_one`, `score_one` or `predict_one`."""
        return (dict(zip(self.options.features, row, strict=True)),)

    def _learn_row(self, row: list[float]) -> None:
        self._model.learn_one(*self._build_arguments(row))
        self._recent_rows.append(row)
        self._learned_count += 1

    def forget(self, slots: Array) -> None:
        self._attempt_exponents[slots] = 0

    def monitor(self) -> dict[str, Any]:
        return {"model": self.model_class.__name__, "learnt": self._learned_count}

    def save(self) -> Any:
        """Return recent rows to retrain from, since only pickle can serialise a river model."""
        return {"features": list(self.options.features), "rows": np.array(self._recent_rows, np.float32)}

    def load(self, state: Any) -> None:
        if state["features"] == list(self.options.features):
            for row in state["rows"].tolist():
                self._process_row(row, NO_SLOT)


class _DetectorAdapter(_RiverAdapter):
    classes = ("learning", "ordinary", "anomalous")
    Options = DetectorOptions

    def __init__(self, options: DetectorOptions, context: Context) -> None:
        super().__init__(options, context)
        self.alerts = ("anomalous",) if options.alert else ()
        self._recent_scores: deque[float] = deque()
        self._sorted_scores: list[float] = []  # the same values as `_recent_scores`
        self._threshold = math.inf if options.threshold is None else options.threshold
        self._anomaly_count = 0
        self._is_univariate = isinstance(self._model, base.SupervisedAnomalyDetector)
        if self._is_univariate and len(options.features) > 1:
            raise CisaError(
                f"{self.model_class.__name__} scores one feature, but `features` is {options.features}: "
                'set `features = ["attempts"]`, for example'
            )

    def _build_arguments(self, row: list[float]) -> tuple[Any, ...]:
        return ({}, row[0]) if self._is_univariate else super()._build_arguments(row)

    def _process_row(self, row: list[float], slot: int) -> tuple[int, float]:
        score = float(self._model.score_one(*self._build_arguments(row))) if self._learned_count else 0.0
        if self._learned_count < self.options.warm_up:
            label = LEARNING
        elif score > self._threshold:
            label = ANOMALOUS
            if slot != NO_SLOT:
                self._anomaly_count += 1
        else:
            label = ORDINARY
        self._learn_row(row)
        # Scores from the first half of the warm-up are not representative of later ones.
        if self.options.threshold is None and 2 * self._learned_count >= self.options.warm_up:
            self._update_threshold(score)
        return label, score

    def _update_threshold(self, score: float) -> None:
        if not math.isfinite(score):
            return
        sorted_scores = self._sorted_scores
        self._recent_scores.append(score)
        bisect.insort(sorted_scores, score)
        if len(self._recent_scores) > HISTORY_CAPACITY:
            del sorted_scores[bisect.bisect_left(sorted_scores, self._recent_scores.popleft())]
        quantile_score = sorted_scores[math.ceil(self.options.quantile * (len(sorted_scores) - 1))]
        median_score = sorted_scores[len(sorted_scores) // 2]
        self._threshold = quantile_score + THRESHOLD_MARGIN * max(0, quantile_score - median_score)

    def explain(self, features: Mapping[str, float], opinion: Opinion) -> str:
        model_name = self.model_class.__name__
        if opinion.label == "learning":
            return f"{model_name} was still learning what is usual."
        if self.options.threshold is None:
            threshold_text = f"the {self.options.quantile:g} quantile of recent scores"
        else:
            threshold_text = f"{self.options.threshold:g}"
        comparison = "above" if opinion.label == "anomalous" else "not above"
        return (
            f"{model_name} gave it a score of {opinion.detail:.3g}, which is {comparison} {threshold_text}."
        )

    def monitor(self) -> dict[str, Any]:
        summary = super().monitor() | {"anomalies": self._anomaly_count}
        if math.isfinite(self._threshold):
            summary["threshold"] = self._threshold
        return summary


class _ClustererAdapter(_RiverAdapter):
    classes = ("learning", "clustered")
    Options = RiverOptions

    def __init__(self, options: RiverOptions, context: Context) -> None:
        super().__init__(options, context)
        self._cluster_by_slot: dict[int, int] = {}

    def _process_row(self, row: list[float], slot: int) -> tuple[int, float]:
        self._learn_row(row)
        if slot == NO_SLOT:
            return LEARNING, 0
        cluster_id = int(self._model.predict_one(*self._build_arguments(row)))
        self._cluster_by_slot[slot] = cluster_id
        return ORDINARY, cluster_id

    def forget(self, slots: Array) -> None:
        super().forget(slots)
        for slot in self._cluster_by_slot.keys() & slots.tolist():
            del self._cluster_by_slot[slot]

    def explain(self, features: Mapping[str, float], opinion: Opinion) -> str:
        if opinion.label == "learning":
            return f"{self.model_class.__name__} has not seen it yet."
        return f"{self.model_class.__name__} put it in its cluster {opinion.detail:.0f}."

    def monitor(self) -> dict[str, Any]:
        largest_clusters = Counter(self._cluster_by_slot.values()).most_common(100)
        sizes = [{"cluster": cluster_id, "sources": size} for cluster_id, size in largest_clusters]
        return super().monitor() | {"sizes": sizes}


def wrap_river_model(model_class: type) -> type[Algorithm]:
    """Create an algorithm class that runs the river anomaly detector or clusterer `model_class`."""
    adapter_class: type[_RiverAdapter]
    if issubclass(model_class, base.AnomalyDetector | base.SupervisedAnomalyDetector):
        adapter_class = _DetectorAdapter
    elif issubclass(model_class, base.Clusterer):
        adapter_class = _ClustererAdapter
    else:
        raise CisaError(f"river's {model_class.__name__} is neither an anomaly detector nor a clusterer")
    summary = f"Runs river's {model_class.__name__} on the features of each source."
    return type(model_class.__name__, (adapter_class,), {"model_class": model_class, "__doc__": summary})
