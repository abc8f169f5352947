"""The three tiers by which light models adapt to a stream of labelled batches.

1. Each batch: a new model is trained for each attack type that no active model detects.
2. Each period: the models of an attack type are replaced by one that is trained on all of the period's
   examples, with the union of their features.
3. Each batch: models that perform poorly are retired, retired models that are useful again are reactivated,
   and the meta-model is retrained.
"""

from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from cisa.errors import CisaError
from cisa.learning.data.labels import get_classes, validate_label_costs
from cisa.learning.data.table import Table
from cisa.learning.light.batch import BATCH_COLUMN, TYPE_COLUMN, Batch, build_frame, downsample_frame
from cisa.learning.light.history import History, ModelEntry, decode_history
from cisa.learning.light.learning import cluster_light_models, fit_light_model, fit_meta_model
from cisa.learning.light.normal_profiles import (
    ANOMALY,
    MAX_PROFILE_MODELS,
    fit_normal_profiles,
    generate_anomaly_rows,
    has_normal_profiles,
)
from cisa.learning.model.costs import NORMAL, Costs, format_names
from cisa.learning.model.schema import MAX_LIGHT_MODELS, Feature, LightModel, Model
from cisa.learning.training.settings import Policy
from cisa.learning.training.trainer import add_baseline_tree, build_samples, describe_features

MIN_RECALL = 0.5  # a model with a lower recall on its attack type is retired
TARGET_RECALL = 0.95  # an attack type with this recall needs no further model
MAX_FALSE_POSITIVE_RATE = 0.02
SCORE_DECAY = 0.8  # per batch
# The rows of one batch that are used for training. The attack limits apply per attack type.
MAX_TRAINING_NORMAL_ROWS = 20_000
MAX_TRAINING_ATTACK_ROWS = 2000
# The rows that are stored in the model file, scaled down for tables wider than REFERENCE_COLUMN_COUNT.
MAX_STORED_NORMAL_ROWS = 3000
MAX_STORED_ATTACK_ROWS = 300
REFERENCE_COLUMN_COUNT = 64


class Change(NamedTuple):
    """One line of the report of an update."""

    name: str  # of the model or, if none was trained, of the attack type
    action: str
    reason: str


class _BatchUpdate:
    """The application of one labelled batch to `history`, which is modified in place."""

    def __init__(
        self,
        history: History,
        table: Table,
        features: dict[str, Feature],
        costs: Costs,
        with_normal_profiles: bool,
    ) -> None:
        self.with_normal_profiles = with_normal_profiles
        self.max_active_count = MAX_LIGHT_MODELS - (MAX_PROFILE_MODELS if with_normal_profiles else 0)
        self.history = history
        self.features = features
        self.costs = costs
        self.policy = history.policy
        history.batch_count += 1
        self.batch_number = history.batch_count
        self.changes: list[Change] = []
        self.stored_rows = history.load_examples(features)
        frame = build_frame(table.select_columns(list(features)), costs, self.batch_number)
        self.new_rows = downsample_frame(frame, MAX_TRAINING_NORMAL_ROWS, MAX_TRAINING_ATTACK_ROWS)
        # An attack sample may contain no normal traffic, so stored normal rows make up the deficit.
        normal_count = int((self.new_rows[TYPE_COLUMN] == NORMAL).sum())
        deficit = max(MAX_STORED_NORMAL_ROWS - normal_count, 0)
        stored_normal_rows = self.stored_rows.filter(pl.col(TYPE_COLUMN) == NORMAL).tail(deficit)
        self.batch = Batch(pl.concat([stored_normal_rows, self.new_rows]), features)

    def run(self) -> Model:
        """Apply the three tiers, and return the retrained model with the updated history."""
        history = self.history
        self._update_scores()
        self._retire_failing_models()
        self._reactivate_useful_models()
        self._add_missing_models()
        self._store_examples()
        if self.batch_number % self.policy.period == 0:
            self._merge_period_models()
        self._retire_idle_models()
        if not history.active:
            raise CisaError("no rule distinguishes any attack in the data from its normal records")
        for entry in history.active.values():
            entry.active_batch_count += 1
            entry.last_active_batch = self.batch_number
        for name in history.evict_retired_models():
            self.changes.append(Change(name, "discarded", "the bin is full"))

        light_models = {name: entry.light_model for name, entry in history.active.items()}
        covered_attacks = [attack for light_model in light_models.values() for attack in light_model.attacks]
        is_covered = pl.col(TYPE_COLUMN).is_in(covered_attacks)
        self.stored_rows = self.stored_rows.filter(is_covered | (pl.col(TYPE_COLUMN) == NORMAL))
        history.examples = self.stored_rows.to_dict(as_series=False)
        # Without earlier rows, the meta-model would ignore a model whose attack is absent from this batch.
        earlier_attack_rows = self.stored_rows.filter(is_covered & (pl.col(BATCH_COLUMN) < self.batch_number))
        training_batch = Batch(pl.concat([earlier_attack_rows, self.batch.frame]), self.features)
        if self.with_normal_profiles:
            profile_models, anomaly_rows = self._fit_profile_models()
            light_models |= profile_models
            training_batch = Batch(pl.concat([training_batch.frame, anomaly_rows]), self.features)
        model = fit_meta_model(light_models, training_batch, self.costs)
        model = add_baseline_tree(model, build_samples(training_batch.table, self.costs, self.features))
        return msgspec.structs.replace(model, history=msgspec.Raw(msgspec.json.encode(history)))

    def _fit_profile_models(self) -> tuple[dict[str, LightModel], pl.DataFrame]:
        """Return the models of the period's normal rows, and artificial anomalies for the meta-model."""
        earlier_rows = self.stored_rows.filter(pl.col(BATCH_COLUMN) < self.batch_number)
        batch = Batch(pl.concat([earlier_rows, self.new_rows]), self.features)
        min_similarity = 1 if self.policy.similarity is None else self.policy.similarity
        profile_models = fit_normal_profiles(batch, min_similarity, self.policy.cost_exponent)
        return profile_models, generate_anomaly_rows(batch, profile_models.values())

    def _get_failure_reason(self, light_model: LightModel) -> str | None:
        """Return why `light_model` performs too poorly on the batch, or None if it does not."""
        recalls, false_positive_rate = self.batch.evaluate_model(light_model)
        if false_positive_rate > MAX_FALSE_POSITIVE_RATE:
            return f"it flags {false_positive_rate:.1%} of normal records"
        if recalls and max(recalls.values()) < MIN_RECALL:
            return f"it catches {max(recalls.values()):.0%} of its attack"
        return None

    def _compute_joint_recall(self, attack: str, *extra_models: LightModel) -> float:
        """Return the fraction of `attack` that any of its active models or `extra_models` detects."""
        rows = self.batch.rows_by_type[attack]
        light_models = [entry.light_model for entry in self.history.active.values()]
        light_models += extra_models
        predictions = [
            self.batch.predict_classes(light_model)[rows]
            for light_model in light_models
            if attack in light_model.attacks
        ]
        return float(np.any(predictions, axis=0).mean())

    def _update_scores(self) -> None:
        for entry in (*self.history.active.values(), *self.history.retired.values()):
            recall = max(self.batch.evaluate_model(entry.light_model).recalls.values(), default=0)
            batch_score = 0 if self._get_failure_reason(entry.light_model) else recall
            entry.score = round(SCORE_DECAY * entry.score + (1 - SCORE_DECAY) * batch_score, 6)
            if batch_score:
                entry.last_hit_batch = self.batch_number

    def _retire_model(self, name: str, reason: str) -> None:
        self.history.retired[name] = self.history.active.pop(name)
        self.changes.append(Change(name, "retired", reason))

    def _retire_failing_models(self) -> None:
        for name, entry in list(self.history.active.items()):
            if reason := self._get_failure_reason(entry.light_model):
                self._retire_model(name, reason)

    def _retire_idle_models(self) -> None:
        active = self.history.active
        names = sorted(active, key=lambda name: (active[name].last_hit_batch, active[name].score))
        # The most recently useful model is exempt, so that a site without attacks still has a model.
        for name in names[:-1]:
            last_hit_batch = active[name].last_hit_batch
            if self.batch_number - last_hit_batch >= self.policy.patience:
                self._retire_model(name, f"its attack has been absent since batch {last_hit_batch}")
            elif len(active) > self.max_active_count:
                self._retire_model(name, f"at most {self.max_active_count} models are active")

    def _improves_recall(self, light_model: LightModel, attack: str) -> bool:
        current_recall = self._compute_joint_recall(attack)
        return current_recall < min(self._compute_joint_recall(attack, light_model), TARGET_RECALL)

    def _reactivate_useful_models(self) -> None:
        retired = self.history.retired
        for name in sorted(retired, key=lambda name: (-retired[name].score, -retired[name].created_batch)):
            light_model = retired[name].light_model
            improved_attacks = [
                attack
                for attack, recall in self.batch.evaluate_model(light_model).recalls.items()
                if recall >= MIN_RECALL and self._improves_recall(light_model, attack)
            ]
            if improved_attacks and not self._get_failure_reason(light_model):
                self.history.active[name] = retired.pop(name)
                self.changes.append(Change(name, "revived", f"{format_names(improved_attacks)} is back"))

    def _add_models(
        self, light_models: list[LightModel], batch: Batch, batch_label: str, reason: str
    ) -> None:
        """Activate `light_models`, clustered if the policy says so, under names like ATTACK@`batch_label`."""
        if self.policy.similarity is not None:
            light_models = cluster_light_models(
                light_models, self.policy.similarity, batch, self.costs, self.policy.cost_exponent
            )
        for light_model in light_models:
            first_attack, *other_attacks = light_model.attacks
            suffix = f"+{len(other_attacks)}" if other_attacks else ""
            name = f"{first_attack[:150]}{suffix}@{batch_label}"
            while name in self.history.active or name in self.history.retired or name in self.features:
                name += "'"
            self.history.active[name] = ModelEntry(light_model, self.batch_number, self.batch_number)
            self.changes.append(Change(name, "added", reason))

    def _add_missing_models(self) -> None:
        new_models = []
        for attack in self.batch.attacks:
            recall = self._compute_joint_recall(attack)
            if recall < TARGET_RECALL:
                light_model = fit_light_model(
                    self.batch, [attack], self.features, self.costs, self.policy.cost_exponent
                )
                if light_model and self._compute_joint_recall(attack, light_model) > recall:
                    new_models.append(light_model)
                elif not recall:
                    self.changes.append(Change(attack, "not learnt", "no rule tells it from normal records"))
        self._add_models(
            new_models, self.batch, str(self.batch_number), "no active model caught enough of its attack"
        )

    def _store_examples(self) -> None:
        """Retain a sample of each type from the last `policy.period` batches that contained that type."""
        rows = pl.concat([self.stored_rows, self.new_rows])
        recency_rank = pl.col(BATCH_COLUMN).rank("dense", descending=True).over(TYPE_COLUMN)
        rows = rows.filter(recency_rank <= self.policy.period)
        scale = min(1, REFERENCE_COLUMN_COUNT / len(self.features))
        self.stored_rows = downsample_frame(
            rows, int(MAX_STORED_NORMAL_ROWS * scale), int(MAX_STORED_ATTACK_ROWS * scale)
        )

    def _merge_period_models(self) -> None:
        """Replace the models of each attack type by one, if it has several and one dates from this period."""
        active = self.history.active
        first_batch = self.batch_number - self.policy.period + 1
        period_batch = Batch(self.stored_rows, self.features)
        entries = {
            name: entry for name, entry in self.history.retired.items() if entry.created_batch >= first_batch
        }
        entries |= active
        merged_models = []
        replaced_names: set[str] = set()
        for attack in period_batch.attacks:
            attack_entries = {
                name: entry for name, entry in entries.items() if attack in entry.light_model.attacks
            }
            has_new_model = any(entry.created_batch >= first_batch for entry in attack_entries.values())
            if len(attack_entries) < 2 or not has_new_model:
                continue
            feature_names = set().union(
                *(entry.light_model.get_feature_names() for entry in attack_entries.values())
            )
            merged_model = fit_light_model(
                period_batch, [attack], feature_names, self.costs, self.policy.cost_exponent
            )
            if merged_model and not self._get_failure_reason(merged_model):
                merged_models.append(merged_model)
                for name, entry in attack_entries.items():
                    # A model that also detects other attack types stays active.
                    if name in active and entry.light_model.attacks == (attack,):
                        replaced_names.add(name)
        for name in sorted(replaced_names):
            self._retire_model(name, "a model of the whole period replaces it")
        batch_label = f"{first_batch}-{self.batch_number}"
        self._add_models(merged_models, period_batch, batch_label, "it generalises the period's models")


def _apply_batch(
    history: History, table: Table, costs: Costs, with_normal_profiles: bool
) -> tuple[Model, list[Change]]:
    if with_normal_profiles and costs.find_missing_classes([ANOMALY]):
        raise CisaError(f"normal profiles add the class {ANOMALY}, so --costs must define a cost for it")
    update = _BatchUpdate(history, table, describe_features(table, costs), costs, with_normal_profiles)
    attack_count = len(update.batch.attacks)
    if attack_count > update.max_active_count:
        raise CisaError(
            f"the data has {attack_count} attack labels; "
            f"light models support at most {update.max_active_count}"
        )
    return update.run(), update.changes


def train_light_models(
    table: Table, costs: Costs, policy: Policy, *, with_normal_profiles: bool = False
) -> tuple[Model, list[Change]]:
    """Train light models and their meta-model, with `table` as the first batch."""
    get_classes(table, costs)  # validates the labels
    return _apply_batch(History(policy), table, costs, with_normal_profiles)


def adapt_model(
    model: Model, table: Table, costs: Costs, **policy_overrides: object
) -> tuple[Model, list[Change]]:
    """Return a copy of `model` that is updated with the batch `table`, and the changes.

    `policy_overrides` replace fields of the stored `Policy`.
    """
    history = decode_history(model)
    history.policy = msgspec.structs.replace(history.policy, **policy_overrides)
    validate_label_costs(table, costs)
    adapted, changes = _apply_batch(
        history, select_model_inputs(model, table), costs, has_normal_profiles(model)
    )
    return adapted.with_definitions(model.constructed), changes


def select_model_inputs(model: Model, table: Table) -> Table:
    """Return the columns of `table` that `model` was trained on. Each must exist and have the same type."""
    required = model.get_input_features()
    if missing := required.keys() - table.columns.keys():
        raise CisaError(f"the data lacks features that the model was trained on: {format_names(missing, 50)}")
    mismatched = [
        name
        for name, feature in required.items()
        if feature.categorical != (table.columns[name].categories is not None)
    ]
    if mismatched:
        raise CisaError(f"the data has text for numbers, or numbers for text, in {format_names(mismatched)}")
    return table.select_columns(list(required))
