"""Script generation for Suricata and Zeek: a fixed runtime plus statements that define the model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from string import ascii_letters, digits

from cisa.features.connections.catalogue import CATALOGUE, WINDOWS, TrafficFeature
from cisa.features.connections.history import MAX_LOOKBACK
from cisa.features.connections.services import SERVICE_NAMES_BY_PROTOCOL
from cisa.features.connections.stream import RELEASE_INTERVAL
from cisa.learning.model.costs import CostMatrices, format_names
from cisa.learning.model.schema import Condition, LightModel, Model, Rule, Stage
from cisa.records import SECOND

_UNESCAPED_BYTES = frozenset((ascii_letters + digits + " _-.,:=<>!{}/()").encode())
_CONSTRUCTOR_BY_OPERATOR = {
    "<=": "less_or_equal",
    ">": "greater_than",
    "in": "in_set",
    "not in": "not_in_set",
}
_MODEL_PLACEHOLDER = "MODEL GOES HERE"


@dataclass(frozen=True)
class Language:
    """The syntax and the supported features of an export target."""

    name: str
    runtime_file: str
    comment_prefix: str
    byte_escape_format: str
    list_format: str
    false_literal: str
    true_literal: str
    block_start: str  # A block encloses the statements of one rule list.
    block_end: str
    features: frozenset[str]

    def format_string(self, value: str) -> str:
        characters = (
            chr(byte) if byte in _UNESCAPED_BYTES else self.byte_escape_format.format(byte)
            for byte in value.encode()
        )
        return '"' + "".join(characters) + '"'

    def format_numbers(self, values: Iterable[float]) -> str:
        return self._format_items(repr(float(value)) for value in values)

    def format_conditions(self, conditions: Iterable[Condition]) -> str:
        return self._format_items(map(self._format_condition, conditions))

    def _format_items(self, items: Iterable[str]) -> str:
        return self.list_format.format(", ".join(items))

    def _format_condition(self, condition: Condition) -> str:
        if isinstance(condition.value, tuple):
            operand = self._format_items(map(self.format_string, condition.value))
        else:
            operand = repr(float(condition.value))
        constructor = _CONSTRUCTOR_BY_OPERATOR[condition.operator]
        return f"{constructor}({self.format_string(condition.feature)}, {operand})"


SURICATA = Language(
    name="Suricata",
    runtime_file="suricata.lua",
    comment_prefix="--",
    byte_escape_format="\\{:03d}",
    list_format="{{{}}}",
    false_literal="false",
    true_literal="true",
    block_start="run_block(function()",  # LuaJIT limits the number of constants in one function.
    block_end="end)",
    features=frozenset(CATALOGUE),
)
ZEEK = Language(
    name="Zeek",
    runtime_file="model.zeek",
    comment_prefix="#",
    byte_escape_format="\\x{:02x}",
    list_format="vector({})",
    false_literal="F",
    true_literal="T",
    block_start="{",
    block_end="}",
    features=frozenset(CATALOGUE) - {"urgent", "wrong_fragment"},
)


def _get_tested_light_models(model: Model) -> dict[str, LightModel]:
    tested_names = model.get_tested_features()
    return {name: light_model for name, light_model in model.light_models.items() if name in tested_names}


def _iter_numbered_rules(model: Model) -> Iterator[tuple[str, Rule, tuple[str, ...]]]:
    """Yield (rule ID, rule, classes) for each exported rule."""
    for stage_number, stage in enumerate(model.stages, 1):
        for estimator_number, estimator in enumerate(stage.estimators, 1):
            for rule_number, rule in enumerate(estimator.rules, 1):
                yield f"{stage_number}.{estimator_number}.{rule_number}", rule, model.classes
    for name, light_model in _get_tested_light_models(model).items():
        for rule_number, rule in enumerate(light_model.rules, 1):
            yield f"{rule_number} of {name}", rule, light_model.classes


def describe_unsupported_rules(model: Model, language: Language) -> list[str]:
    """Return a message for each rule that tests a feature that `language` cannot compute."""
    available_names = language.features | model.light_models.keys()
    messages = []
    for rule_id, rule, classes in _iter_numbered_rules(model):
        if missing := {condition.feature for condition in rule.conditions} - available_names:
            messages.append(f"rule {rule_id} needs {format_names(missing)}: {rule.format_text(classes)}")
    return messages


def _generate_catalogue(model: Model, language: Language, answer_seconds: float) -> Iterator[str]:
    quote = language.format_string
    required_names = model.get_required_features()
    release_seconds = answer_seconds + RELEASE_INTERVAL / SECOND
    yield f"set_limits({float(answer_seconds)}, {release_seconds}, {MAX_LOOKBACK});"
    for protocol, names_by_port in SERVICE_NAMES_BY_PROTOCOL.items():
        for port, name in names_by_port.items():
            yield f"add_service({protocol}, {port}, {quote(name)});"
    for name, (by_host, span, max_count) in WINDOWS.items():
        by_host_literal = language.true_literal if by_host else language.false_literal
        yield f"add_window({quote(name)}, {by_host_literal}, {span / SECOND}, {max_count});"
    for name, feature in CATALOGUE.items():
        if isinstance(feature, TrafficFeature) and name in required_names:
            yield f"add_traffic_feature({quote(name)}, {quote(feature.window)}, {quote(feature.field)});"


def _generate_classes_and_costs(model: Model, language: Language) -> Iterator[str]:
    for name in model.classes:
        yield f"add_class({language.format_string(name)});"
    cost_matrices = CostMatrices(model.costs, model.classes)
    for service, matrix in zip(("", *cost_matrices.services), cost_matrices.matrices, strict=True):
        yield f"set_costs({language.format_string(service)}, {language.format_numbers(matrix.ravel())});"


def _generate_stage(stage: Stage, classes: tuple[str, ...], language: Language) -> Iterator[str]:
    yield f"add_stage({language.format_numbers(stage.exit_thresholds or [0] * len(classes))});"
    for estimator in stage.estimators:
        yield language.block_start
        yield f"add_estimator({float(estimator.weight)});"
        for rule in estimator.rules:
            necessary_conditions = stage.necessary_conditions.get(classes[rule.predicted_class], ())
            conditions = language.format_conditions(necessary_conditions + rule.conditions)
            rule_text = language.format_string(rule.format_text(classes))
            probabilities = language.format_numbers(rule.probabilities)
            yield f"add_rule({rule_text}, {float(rule.weight)}, {probabilities}, {conditions});"
        yield language.block_end


def _generate_light_model(name: str, light_model: LightModel, language: Language) -> Iterator[str]:
    yield language.block_start
    yield f"add_light_model({language.format_string(name)});"
    for rule in light_model.rules:
        verdict = language.format_string(light_model.classes[rule.predicted_class])
        yield f"add_light_rule({verdict}, {language.format_conditions(rule.conditions)});"
    yield language.block_end


def generate_script(model: Model, language: Language, answer_seconds: float) -> str:
    """Return the runtime of `language` with the definition of `model` in place of its placeholder."""
    comment = language.comment_prefix
    lines = [
        f"{comment} NOT TRANSLATED: {message}" for message in describe_unsupported_rules(model, language)
    ]
    lines += _generate_catalogue(model, language, answer_seconds)
    lines += _generate_classes_and_costs(model, language)
    for stage in model.stages:
        lines += _generate_stage(stage, model.classes, language)
    for name, light_model in _get_tested_light_models(model).items():
        lines += _generate_light_model(name, light_model, language)
    runtime = (Path(__file__).parent / language.runtime_file).read_text(encoding="utf-8")
    return runtime.replace(f"{comment} {_MODEL_PLACEHOLDER}", "\n".join(lines))
