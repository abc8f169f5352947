"""Connects the classifier to the stored resolutions, which are its only persistent state besides a reset.

river can store a model only as a pickle, so each start learns the resolutions again.
"""

import logging
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from cisa.errors import CisaError
from cisa.files import replace_atomically
from cisa.incidents.database import Database
from cisa.incidents.feedback.classifier import Example, FeedbackClassifier
from cisa.incidents.resolutions import IncidentResolved, iter_resolutions

log = logging.getLogger(__name__)

VERSION = 1


class _FeedbackFile(msgspec.Struct):
    version: int
    reset_time: float = 0.0  # seconds since the epoch; earlier resolutions are not learnt


def _read_reset_time(path: Path) -> float:
    try:
        contents = msgspec.json.decode(path.read_bytes(), type=_FeedbackFile)
    except FileNotFoundError:
        return 0.0
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        log.warning("%s is damaged, so its modification time counts as the reset: %s", path, error)
        return path.stat().st_mtime
    if contents.version > VERSION:
        raise CisaError(f"{path}: has version {contents.version}, and this release reads up to {VERSION}")
    return contents.reset_time


class FeedbackService:
    def __init__(
        self, classifier: FeedbackClassifier, database: Database, path: Path, is_inside: Callable[[str], bool]
    ) -> None:
        """Train `classifier` on the resolutions since the reset that the file at `path` records."""
        self.classifier = classifier
        self._path = path
        self._is_inside = is_inside
        try:
            messages = iter_resolutions(database, _read_reset_time(path))
            classifier.replace_examples(map(self._build_example, messages))
        except sqlite3.Error as error:  # a full disk can delay the migration that adds the table
            log.warning("cannot read the resolutions, so feedback starts empty: %s", error)

    def learn_resolution(self, message: IncidentResolved) -> None:
        if message.resolution:
            self.classifier.learn_example(self._build_example(message))
        else:
            self.classifier.remove_example(message.incident.id)

    def save_reset(self) -> None:
        """Record that no resolution up to now is to be learnt at the next start. Raise `OSError`."""
        with replace_atomically(self._path) as file:
            file.write(msgspec.json.encode(_FeedbackFile(VERSION, time.time())))

    def summarize_examples(self) -> list[dict[str, Any]]:
        """Return the number of true and false positives that were learnt, per class."""
        rows: dict[str, dict[str, Any]] = {}
        for example in self.classifier.examples.values():
            label = example.finding.label
            row = rows.setdefault(label, {"class": label, "true_positives": 0, "false_positives": 0})
            row["true_positives" if example.is_true_positive else "false_positives"] += 1
        return [rows[label] for label in sorted(rows)]

    def _build_example(self, message: IncidentResolved) -> Example:
        finding = message.incident.finding
        is_true_positive = message.resolution == "true_positive"
        return Example(message.incident.id, is_true_positive, self._is_inside(finding.subject), finding)
