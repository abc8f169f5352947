"""The algorithms that classify sources, with the feature levels and label properties of each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cisa.actors.algorithm_actor import AlgorithmActor
from cisa.algorithms.contract import Feature
from cisa.bus.messages import PRIMARY_INDEX, PRIMARY_NAME
from cisa.errors import CisaError
from cisa.features.catalogue import Catalogue
from cisa.records import Array

MAX_CLASSIFIERS = 16
LABEL_COUNT = 256  # a label is one byte, and 0 means unclassified
UNREPORTED_CLASSES = ("too_early", "normal")


@dataclass(frozen=True)
class ClassifierEntry:
    """One classifier. Its index in `ClassifierSet.entries` is its column in the matrix of opinions."""

    actor: AlgorithmActor
    lowest_level: int  # the level that a source must reach before it is classified
    highest_level: int  # features of higher levels do not trigger an update
    is_alert: Array  # by label: whether it opens an incident
    is_reportable: Array  # by label: whether reports list it


def build_classifier_entry(actor: AlgorithmActor, catalogue: Catalogue) -> ClassifierEntry:
    """Derive the entry from the algorithm's declarations. Raise `CisaError` if they are invalid."""
    algorithm = actor.algorithm
    levels = []
    for feature in algorithm.features:
        name = feature.name if isinstance(feature, Feature) else feature
        if name not in catalogue.level_by_name:
            raise CisaError(f"algorithm {actor.name}: there is no feature {name!r}")
        levels.append(catalogue.level_by_name[name])
    highest_level = max(levels, default=1)
    lowest_level = min(levels, default=1) if algorithm.nested else highest_level

    if len(algorithm.classes) >= LABEL_COUNT:
        raise CisaError(
            f"algorithm {actor.name}: `classes` can have at most {LABEL_COUNT - 1} entries, "
            f"got {len(algorithm.classes)}"
        )
    is_alert = np.zeros(LABEL_COUNT, np.bool_)
    is_reportable = np.zeros(LABEL_COUNT, np.bool_)
    is_primary = actor.name == PRIMARY_NAME
    for label, class_name in enumerate(algorithm.classes, 1):
        is_alert[label] = class_name in algorithm.alerts
        # Only the primary classifier has classes that are reported without opening an incident.
        is_reportable[label] = is_alert[label] or (is_primary and class_name not in UNREPORTED_CLASSES)
    return ClassifierEntry(actor, lowest_level, highest_level, is_alert, is_reportable)


class ClassifierSet:
    """The actors whose algorithms declare `classes`, in column order."""

    def __init__(self, actors: Sequence[AlgorithmActor], catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.entries = [
            build_classifier_entry(actor, catalogue) for actor in actors if actor.algorithm.classes
        ]
        if len(self.entries) > MAX_CLASSIFIERS:
            raise CisaError(
                f"at most {MAX_CLASSIFIERS} algorithms can classify sources, got {len(self.entries)}"
            )
        self.min_attempts = min(entry.actor.algorithm.min_attempts for entry in self.entries)

    @property
    def primary(self) -> ClassifierEntry:
        return self.entries[PRIMARY_INDEX]

    def get_flagged_mask(self, opinions: Array) -> Array:
        """Return, for each row of `opinions`, whether any classifier alerts."""
        is_flagged = np.zeros(len(opinions), np.bool_)
        for classifier_index, entry in enumerate(self.entries):
            is_flagged |= entry.is_alert[opinions["label"][:, classifier_index]]
        return is_flagged

    def build_label_mask(self, class_name: str | None) -> Array:
        """Build a mask, indexed by classifier and label, that selects `class_name`, or all labels for None.

        Raise `LookupError` if no classifier has that class.
        """
        label_mask = np.full((len(self.entries), LABEL_COUNT), class_name is None)
        for row, entry in zip(label_mask, self.entries, strict=True):
            classes = entry.actor.algorithm.classes
            row[1 : 1 + len(classes)] |= np.array(classes) == class_name
        if not label_mask.any():
            # The API prefixes this text with the name of the query parameter.
            names = dict.fromkeys(name for entry in self.entries for name in entry.actor.algorithm.classes)
            raise LookupError(f"must be one of {', '.join(names)}")
        return label_mask

    def compute_severity(self, opinions: Array) -> Array:
        """Return a sort key for each row of `opinions`.

        An alert of another classifier ranks just below the primary classifier's lowest alerting class.
        """
        primary_severity = 2 * opinions["label"][:, PRIMARY_INDEX].astype(np.int64)
        min_alert_severity = 2 * int(self.primary.is_alert.argmax()) - 1
        flagged_severity = np.maximum(primary_severity, min_alert_severity)
        return np.where(self.get_flagged_mask(opinions), flagged_severity, primary_severity)
