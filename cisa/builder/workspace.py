"""The builder's files in the directory `models`: the models, and an index of them with the current draft."""

import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cisa.errors import CisaError
from cisa.features.connections.definitions import Definition
from cisa.files import replace_atomically

log = logging.getLogger(__name__)

VERSION = 1
MAX_MODELS = 20
MAX_ACTIVATIONS = 10  # the depth of rollbacks


class CandidateFeature(Struct, frozen=True):
    name: str
    description: str
    is_selected: bool
    definition: Definition | None = None  # None for a feature of the catalogue
    pattern: str = ""  # the episode that it was constructed from


class Draft(Struct, frozen=True):
    """The result of mining, which awaits review. Times are in microseconds."""

    since: int
    until: int
    class_counts: dict[str, int]  # labelled connections
    unlabelled_count: int
    pattern_count: int
    initial_cost: float  # in validation, with only the basic features
    final_cost: float
    features: tuple[CandidateFeature, ...]

    def with_selection(self, names: Sequence[str]) -> Draft:
        """Return a copy in which exactly the features in `names` are selected."""
        if unknown_names := set(names) - {feature.name for feature in self.features}:
            raise CisaError(f"features: the draft has no feature {min(unknown_names)[:100]!r}")
        features = (replace(feature, is_selected=feature.name in names) for feature in self.features)
        return replace(self, features=tuple(features))


class Score(Struct, frozen=True):
    """One model's results on the held-out connections."""

    attack_count: int
    detected_count: int
    normal_count: int
    false_alarm_count: int
    flagged_host_count: int  # sources with a false alarm
    feature_cost: float  # per connection


class ModelRecord(Struct, frozen=True):
    id: int
    since: int
    until: int
    classes: tuple[str, ...]
    features: tuple[str, ...]  # those that its rules use
    training_count: int
    score: Score
    running_name: str | None = None  # of the model that was running during the training
    running_score: Score | None = None


class Index(Struct, frozen=True):
    """The contents of `index.json`. The field names of this module's structs are stored."""

    version: int = VERSION
    draft: Draft | None = None
    models: tuple[ModelRecord, ...] = ()  # oldest first
    activations: tuple[int, ...] = ()  # model ids, of which the last is active

    @property
    def active_id(self) -> int | None:
        return self.activations[-1] if self.activations else None


class _Header(Struct):
    version: int


class Workspace:
    """The caller serializes changes. Any thread may read `index`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._index_path = directory / "index.json"
        self.index = self._read_index()

    def get_model_path(self, model_id: int) -> Path:
        return self.directory / f"{model_id}.json"

    def save_index(self, index: Index) -> None:
        try:
            self.directory.mkdir(exist_ok=True)
            with replace_atomically(self._index_path) as file:
                file.write(msgspec.json.encode(index))
        except OSError as error:
            raise CisaError(f"{self._index_path}: {error.strerror}") from None
        self.index = index

    def add_model(self, record: ModelRecord) -> None:
        """Add `record`. Above `MAX_MODELS`, delete the oldest model that no rollback can reach."""
        models = [*self.index.models, record]
        expired = [model for model in models if model.id not in self.index.activations]
        expired = expired[: max(0, len(models) - MAX_MODELS)]
        self.save_index(replace(self.index, models=tuple(model for model in models if model not in expired)))
        for model in expired:
            self.get_model_path(model.id).unlink(missing_ok=True)

    def _read_index(self) -> Index:
        try:
            data = self._index_path.read_bytes()
            version = msgspec.json.decode(data, type=_Header).version
            if version > VERSION:
                raise CisaError(
                    f"{self._index_path}: has version {version}, and this release reads up to {VERSION}"
                )
            return msgspec.json.decode(data, type=Index)
        except FileNotFoundError:
            return Index()
        except OSError as error:
            raise CisaError(f"{self._index_path}: {error.strerror}") from None
        except msgspec.DecodeError as error:
            log.warning("%s is damaged, so no built model is active: %s", self._index_path, error)
            return Index()
