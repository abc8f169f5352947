"""An online nearest-neighbour classifier of true and false positives, with one model per incident class."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import replace
lazy from river.neighbors import KNNClassifier, LazySearch

from cisa.bus.messages import Finding
from cisa.incidents.feedback.signature import MAX_DISTANCE, Signature, compute_distance
from cisa.incidents.incident import SEVERITIES, Incident

MAX_EXAMPLES = 1000
MAX_EXAMPLES_PER_CLASS = 100  # each finding is compared with all examples of its class
MIN_EXAMPLE_COUNT = 3
MIN_SOURCE_COUNT = 3  # distinct sources that make a pattern benign for the rest of their network
MIN_RAISE_PROBABILITY = 0.75

# river answers an exact match with its label alone. With this minimum distance, every neighbour votes.
_MIN_DISTANCE = 1e-9

type ClassKey = tuple[str, str, str, bool]


class Example(NamedTuple):
    """A resolved incident."""

    incident_id: str
    is_true_positive: bool
    is_inside: bool  # whether the subject is in the home networks
    finding: Finding


class _Neighbour(NamedTuple):
    signature: Signature
    is_true_positive: bool


def _get_class_key(finding: Finding, is_inside: bool) -> ClassKey:
    return finding.algorithm, finding.label, finding.kind, is_inside


def _measure_items(query: Any, stored: Any) -> float:
    """Return the distance between the feature dictionaries of a query and of a stored example."""
    distance = compute_distance(
        query["signature"], stored["signature"], is_true_positive=stored["is_true_positive"]
    )
    return max(distance, _MIN_DISTANCE)


class _ClassModel:
    """The examples of one class, and river's classifier over them."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        self.examples: dict[str, Example] = {}  # by incident id, oldest first
        self.true_count = 0
        self._neighbours: list[_Neighbour] = []
        engine = LazySearch(window_size=MAX_EXAMPLES_PER_CLASS, dist_func=_measure_items)
        self._classifier = KNNClassifier(engine=engine, weighted=False)
        for example in examples:
            self.learn_example(example)

    def learn_example(self, example: Example) -> None:
        self.examples[example.incident_id] = example
        self.true_count += example.is_true_positive
        neighbour = _Neighbour(Signature(example.finding), example.is_true_positive)
        self._neighbours.append(neighbour)
        features: dict[Any, Any] = neighbour._asdict()
        self._classifier.learn_one(features, example.is_true_positive)

    def find_neighbours(self, signature: Signature) -> list[_Neighbour]:
        """Return the examples within `MAX_DISTANCE` of `signature`."""
        return [
            neighbour
            for neighbour in self._neighbours
            if compute_distance(signature, neighbour.signature, is_true_positive=neighbour.is_true_positive)
            <= MAX_DISTANCE
        ]

    def predict_probability(self, signature: Signature, neighbour_count: int) -> float:
        """Return the probability of a true positive, by the vote of the nearest `neighbour_count`."""
        self._classifier.n_neighbors = neighbour_count
        return float(self._classifier.predict_proba_one({"signature": signature}).get(True, 0))


def _count_benign_evidence(signature: Signature, neighbours: list[_Neighbour], is_inside: bool) -> int:
    """Count the false positives of the same subject or, if several share the pattern, of its network."""
    subjects = [
        neighbour.signature.finding.subject
        for neighbour in neighbours
        if not neighbour.is_true_positive and (is_inside or neighbour.signature.network == signature.network)
    ]
    if len(set(subjects)) >= MIN_SOURCE_COUNT:
        return len(subjects)
    return subjects.count(signature.finding.subject)


def _shift_severity(incident: Incident, step: int, reason: str) -> Incident:
    severity = SEVERITIES[SEVERITIES.index(incident.severity) + step]
    return replace(incident, severity=severity, detected_severity=incident.severity, feedback=reason)


class FeedbackClassifier:
    """Learns from resolutions, and moves the severity of similar incidents by one step.

    One thread uses it. Other threads may read `examples`, which is replaced and never mutated.
    """

    def __init__(self) -> None:
        self.examples: dict[str, Example] = {}  # by incident id, oldest first
        self._models: dict[ClassKey, _ClassModel] = {}

    def replace_examples(self, examples: Iterable[Example] = ()) -> None:
        """Discard what was learnt, and learn the newest of `examples`, which are ordered oldest first."""
        windows: defaultdict[ClassKey, deque[tuple[int, Example]]] = defaultdict(
            lambda: deque(maxlen=MAX_EXAMPLES_PER_CLASS)
        )
        for index, example in enumerate(examples):
            windows[_get_class_key(example.finding, example.is_inside)].append((index, example))
        self.examples = {}
        self._models = {}
        for _, example in sorted(chain.from_iterable(windows.values()))[-MAX_EXAMPLES:]:
            self.learn_example(example)

    def learn_example(self, example: Example) -> None:
        """Add `example` in place of an earlier one of its incident, or of the oldest at a limit."""
        self.remove_example(example.incident_id)
        key = _get_class_key(example.finding, example.is_inside)
        if key in self._models and len(self._models[key].examples) >= MAX_EXAMPLES_PER_CLASS:
            self.remove_example(next(iter(self._models[key].examples)))
        if len(self.examples) >= MAX_EXAMPLES:
            self.remove_example(next(iter(self.examples)))
        if key not in self._models:
            self._models[key] = _ClassModel()
        self._models[key].learn_example(example)
        self.examples = self.examples | {example.incident_id: example}

    def remove_example(self, incident_id: str) -> None:
        if incident_id not in self.examples:
            return
        examples = self.examples.copy()
        example = examples.pop(incident_id)
        self.examples = examples
        key = _get_class_key(example.finding, example.is_inside)
        remaining = self._models.pop(key).examples
        del remaining[incident_id]
        if remaining:
            self._models[key] = _ClassModel(remaining.values())  # river cannot unlearn

    def adjust_severity(self, incident: Incident, *, is_inside: bool) -> Incident:
        """Return `incident`, which has its detected severity, adjusted by the vote of its neighbours.

        One similar true positive, or a progression, prevents lowering. A resolved incident is not raised.
        """
        model = self._models.get(_get_class_key(incident.finding, is_inside))
        if model is None:
            return incident
        own_example = self.examples.get(incident.id)
        may_raise = incident.severity != "high" and model.true_count >= MIN_EXAMPLE_COUNT and not own_example
        may_lower = (
            incident.severity != "low"
            and len(model.examples) - model.true_count >= MIN_EXAMPLE_COUNT
            and not incident.progression
            and not (own_example and own_example.is_true_positive)
        )
        if not (may_raise or may_lower):
            return incident
        signature = Signature(incident.finding)
        neighbours = model.find_neighbours(signature)
        if len(neighbours) < MIN_EXAMPLE_COUNT:
            return incident
        probability = model.predict_probability(signature, len(neighbours))
        true_count = sum(neighbour.is_true_positive for neighbour in neighbours)
        if may_raise and true_count >= MIN_EXAMPLE_COUNT and probability >= MIN_RAISE_PROBABILITY:
            reason = f"Raised from {incident.severity}: like {true_count} incidents marked true."
            return _shift_severity(incident, 1, reason)
        if may_lower and probability == 0:
            false_count = _count_benign_evidence(signature, neighbours, is_inside)
            if false_count >= MIN_EXAMPLE_COUNT:
                reason = f"Lowered from {incident.severity}: like {false_count} incidents marked false."
                return _shift_severity(incident, -1, reason)
        return incident
