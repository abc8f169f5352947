"""Export of a model's rules as human-readable text."""

from collections.abc import Iterator

from cisa.learning.model.schema import Model, Rule, Stage


def _format_exit_thresholds(stage: Stage, classes: tuple[str, ...]) -> str:
    if not stage.exit_thresholds:
        return "the rest"
    exits = [
        f"{name} at {threshold:.2%}"
        for name, threshold in zip(classes, stage.exit_thresholds, strict=True)
        if threshold <= 1
    ]
    return ", ".join(exits) or "nothing"


def _format_rule_line(rule_id: str, rule: Rule, classes: tuple[str, ...]) -> str:
    return f"    {rule_id:<9} {max(rule.probabilities):4.0%}  {rule.format_text(classes)}"


def iter_model_lines(model: Model) -> Iterator[str]:
    """Yield the lines that list the stages of `model`, then its light models."""
    for stage_number, stage in enumerate(model.stages, 1):
        yield f"stage {stage_number} decides {_format_exit_thresholds(stage, model.classes)}"
        for class_name, conditions in stage.necessary_conditions.items():
            yield f"  {class_name} only if {', '.join(map(str, conditions))}"
        for estimator_number, estimator in enumerate(stage.estimators, 1):
            yield f"  list {estimator_number}, with a vote of {estimator.weight:g}"
            for rule_number, rule in enumerate(estimator.rules, 1):
                yield _format_rule_line(
                    f"{stage_number}.{estimator_number}.{rule_number}", rule, model.classes
                )
    for name, light_model in model.light_models.items():
        yield f"light model {name}, for {', '.join(light_model.attacks)}"
        for rule_number, rule in enumerate(light_model.rules, 1):
            yield _format_rule_line(str(rule_number), rule, light_model.classes)
