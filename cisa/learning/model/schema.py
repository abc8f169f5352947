"""The model file: JSON that contains only rules and numbers, so loading one cannot execute code.

A model is a cascade of stages. A stage is a weighted vote of rule lists. In a list, the first rule whose
conditions hold gives the probability of each class. Trees are stored the same way, one rule per leaf.
With light models, the stages are the meta-model, and each light model's verdict is one of its features.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from cisa.errors import CisaError
from cisa.features.connections.columns import Level
from cisa.features.connections.definitions import Definitions
from cisa.files import replace_atomically
from cisa.learning.model.costs import MAX_CLASSES, NORMAL, Amount, Costs, format_names

FORMAT = "cisa-model"
VERSION = 1
MAX_BYTES = 32 << 20
MAX_LIGHT_MODELS = 64
MAX_STAGE_RULES = 16_384
MAX_STAGE_CONDITIONS = 32_768  # distinct ones

type UnitInterval = Annotated[float, Meta(ge=0, le=1)]
type Name = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]{1,200}\Z")]


class ModelStruct(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of the structures in a model file."""


class Feature(ModelStruct, frozen=True):
    level: Level
    cost: Amount
    categorical: bool = False


class Condition(ModelStruct, frozen=True, array_like=True):
    """A comparison of one feature with a number or a set of categories."""

    feature: str
    operator: Literal["<=", ">", "in", "not in"]
    value: float | tuple[Name, ...]

    def __post_init__(self) -> None:
        if isinstance(self.value, tuple) != self.operator.endswith("in"):
            raise ValueError(f"the operator `{self.operator}` does not accept the value {self.value!r:.60}")

    def __str__(self) -> str:
        if not isinstance(self.value, tuple):
            return f"{self.feature} {self.operator} {self.value:.12g}"
        if len(self.value) == 1:
            return f"{self.feature} {'=' if self.operator == 'in' else '!='} {self.value[0]}"
        return f"{self.feature} {self.operator} {{{', '.join(self.value)}}}"


class Rule(ModelStruct, frozen=True):
    """A conjunction of conditions, and the class probabilities of the rows that it matches."""

    conditions: tuple[Condition, ...] = field(name="when")
    probabilities: tuple[UnitInterval, ...] = field(name="chances")
    weight: Annotated[float, Meta(ge=1e-12, le=1)]  # the fraction of the training data that it decided

    @property
    def predicted_class(self) -> int:
        """The index of the most probable class."""
        return self.probabilities.index(max(self.probabilities))

    def format_text(self, classes: tuple[str, ...]) -> str:
        return f"{classes[self.predicted_class]} :- {', '.join(map(str, self.conditions)) or 'true'}"


class Estimator(ModelStruct, frozen=True):
    """An ordered rule list and its weight in the vote of a stage."""

    weight: Annotated[float, Meta(ge=1e-12, le=1e6)]
    rules: Annotated[tuple[Rule, ...], Meta(min_length=1)]


class Stage(ModelStruct, frozen=True):
    """One stage of the cascade."""

    estimators: Annotated[tuple[Estimator, ...], Meta(min_length=1, max_length=256)] = field(name="voters")
    # Per class: the probability at which the cascade stops at this stage. A value above 1 disables the exit.
    exit_thresholds: tuple[Amount, ...] = field(default=(), name="gates")
    # Per class: low-cost conditions that held on all its training rows.
    necessary_conditions: dict[str, tuple[Condition, ...]] = field(default_factory=dict, name="necessary")

    def iter_rules(self) -> Iterator[Rule]:
        return (rule for estimator in self.estimators for rule in estimator.rules)

    def get_conditions(self) -> set[Condition]:
        return set().union(
            *(rule.conditions for rule in self.iter_rules()), *self.necessary_conditions.values()
        )

    def get_feature_names(self) -> set[str]:
        return {condition.feature for condition in self.get_conditions()}


class LightModel(ModelStruct, frozen=True):
    """A rule list for one attack type, or for a cluster of attack types."""

    attacks: Annotated[tuple[Name, ...], Meta(min_length=1)]  # labels
    classes: Annotated[tuple[Name, ...], Meta(min_length=2, max_length=MAX_CLASSES)]
    rules: Annotated[tuple[Rule, ...], Meta(min_length=1)]

    def get_feature_names(self) -> set[str]:
        return {condition.feature for rule in self.rules for condition in rule.conditions}


class Header(Struct, frozen=True):
    """The fields that identify the format and type of any model file."""

    format: str
    version: int
    detects: str = "attacks"


class Model(ModelStruct, frozen=True, kw_only=True):
    """A trained attack classifier."""

    format: str = FORMAT
    version: int = VERSION
    learner: Name
    classes: Annotated[tuple[Name, ...], Meta(min_length=2, max_length=MAX_CLASSES)]  # normal comes first
    # All features that were available in training, whether or not a rule tests them.
    features: Annotated[dict[Name, Feature], Meta(max_length=512 + MAX_LIGHT_MODELS)]
    constructed: Definitions = field(default_factory=dict)  # the features that are not in the catalogue
    costs: Costs
    stages: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=8)]
    plain_tree: Stage | None = None  # a cost-insensitive baseline, trained on the same data
    light_models: Annotated[dict[Name, LightModel], Meta(max_length=MAX_LIGHT_MODELS)] = field(
        default_factory=dict, name="lights"
    )
    history: msgspec.Raw = msgspec.Raw(b"null")  # read only by `cisa adapt`

    def __post_init__(self) -> None:
        for stage in self.stages:
            _validate_stage(stage, self.classes, self.features)
        if self.plain_tree:
            _validate_stage(self.plain_tree, self.classes, self.features)
        for name, light_model in self.light_models.items():
            if name not in self.features or not self.features[name].categorical:
                raise ValueError(f"the light model {name!r} is not declared as a categorical feature")
            self.validate_light_model(light_model)

    def validate_light_model(self, light_model: LightModel) -> None:
        """Raise `ValueError` if the rules of `light_model` do not match its classes or the input features."""
        _validate_stage(
            Stage((Estimator(1, light_model.rules),)), light_model.classes, self.get_input_features()
        )

    def get_input_features(self) -> dict[str, Feature]:
        """Return the features that come from the data and not from light models."""
        return {name: feature for name, feature in self.features.items() if name not in self.light_models}

    def get_tested_features(self) -> set[str]:
        """Return the names of the features and light models that the stages test."""
        return set().union(*(stage.get_feature_names() for stage in self.stages))

    def get_required_features(self) -> set[str]:
        """Return the input features that the stages test, directly or through a light model."""
        tested_names = self.get_tested_features()
        required_names = tested_names - self.light_models.keys()
        for name, light_model in self.light_models.items():
            if name in tested_names:
                required_names |= light_model.get_feature_names()
        return required_names

    def with_definitions(self, definitions: Definitions) -> Model:
        """Return a copy that stores those `definitions` that are features of this model."""
        constructed = {name: definition for name, definition in definitions.items() if name in self.features}
        return msgspec.structs.replace(self, constructed=constructed)

    def require_features(self, available_names: Iterable[str], source_name: str) -> None:
        """Raise `CisaError` if a required feature is not in `available_names`."""
        if missing := self.get_required_features().difference(available_names):
            raise CisaError(
                f"the model needs features that {source_name} cannot give: {format_names(missing, 50)}"
            )


def _validate_stage(stage: Stage, classes: tuple[str, ...], features: dict[str, Feature]) -> None:
    if classes[0] != NORMAL or len(set(classes)) < len(classes):
        raise ValueError(f"classes must be distinct and start with {NORMAL}, got {classes!r:.200}")
    rules = list(stage.iter_rules())
    conditions = stage.get_conditions()
    if len(rules) > MAX_STAGE_RULES:
        raise ValueError(f"a stage has {len(rules)} rules, more than the limit of {MAX_STAGE_RULES}")
    if len(conditions) > MAX_STAGE_CONDITIONS:
        raise ValueError(
            f"a stage has {len(conditions)} conditions, more than the limit of {MAX_STAGE_CONDITIONS}"
        )
    if len(stage.exit_thresholds) not in (0, len(classes)):
        raise ValueError(f"`gates` must have 0 or {len(classes)} entries, got {len(stage.exit_thresholds)}")
    if unknown_classes := stage.necessary_conditions.keys() - set(classes):
        raise ValueError(f"`necessary` names unknown classes: {format_names(unknown_classes)}")
    for rule in rules:
        if len(rule.probabilities) != len(classes) or abs(sum(rule.probabilities) - 1) > 0.01:
            raise ValueError(
                f"`chances` must have {len(classes)} entries that sum to 1, got {rule.probabilities!r:.200}"
            )
    for condition in conditions:
        feature = features.get(condition.feature)
        if feature is None or feature.categorical != isinstance(condition.value, tuple):
            raise ValueError(
                f"a condition tests {condition.feature[:60]!r}, which is undeclared or has another type"
            )


def _merge_conditions(first: Condition, second: Condition) -> Condition:
    """Return the conjunction of two conditions with the same feature and operator."""
    value: float | tuple[str, ...]
    if isinstance(first.value, tuple) and isinstance(second.value, tuple):
        combine = set.intersection if first.operator == "in" else set.union
        value = tuple(sorted(combine(set(first.value), second.value)))
    elif first.operator == "<=":
        value = min(first.value, second.value)
    else:
        value = max(first.value, second.value)
    return Condition(first.feature, first.operator, value)


def simplify_conditions(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """Return an equivalent conjunction with at most one condition per feature and operator."""
    merged: dict[tuple[str, str], Condition] = {}
    for condition in conditions:
        key = (condition.feature, condition.operator)
        merged[key] = _merge_conditions(merged.get(key, condition), condition)
    # A "not in" condition is redundant if the feature's "in" condition allows none of its categories.
    for (feature, operator), excluded in list(merged.items()):
        included = merged.get((feature, "in"))
        if operator == "not in" and included and set(included.value).isdisjoint(excluded.value):  # type: ignore[arg-type]
            del merged[feature, operator]
    return tuple(merged.values())


def save_model(model: ModelStruct, path: Path) -> None:
    """Write `model` to `path` atomically, so that a daemon never reads a partial file."""
    data = re.sub(rb'\{"when":', rb"\n\g<0>", msgspec.json.encode(model)) + b"\n"  # one rule per line
    if len(data) > MAX_BYTES:
        raise CisaError(f"the model would be larger than {MAX_BYTES >> 20} MiB; use fewer rounds")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # A device or a pipe must not be replaced.
            return
        with replace_atomically(path) as file:
            file.write(data)
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror}") from None


def load_model(path: Path) -> Model:
    return read_model(path, Model, "attacks")


def detects_anomalies(path: Path) -> bool:
    return read_model(path, Header).detects == "anomalies"


def read_model[T](path: Path, model_type: type[T], detects: str | None = None) -> T:
    """Decode the file at `path` as `model_type`. If `detects` is given, the header's value must equal it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise CisaError(f"{path}: larger than a model may be ({MAX_BYTES >> 20} MiB)")
        if FORMAT not in text:
            raise CisaError(f"{path}: not a model file; `cisa train` creates one")
        header = msgspec.json.decode(text, type=Header)
        if (header.format, header.version) != (FORMAT, VERSION):
            raise CisaError(
                f"{path}: model format {header.version}, but this CISA reads {VERSION}; train again"
            )
        if detects not in (None, header.detects):
            raise CisaError(f"{path}: expected a model of {detects}, not one of {header.detects[:20]}")
        return msgspec.json.decode(text, type=model_type)
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CisaError(f"{path}: not a model file, or a damaged one: it is not UTF-8 text") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise CisaError(f"{path}: the model is damaged: {error}") from None
