"""Light models of normal profiles, whose verdict is `anomaly` for a record outside its service's profile.

A profile is the range of a few features in the normal records of one service. Profiles that read similar
features are clustered into one light model. No attack is needed to learn them, so they can flag attack types
that no other light model knows.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from cisa.errors import CisaError
from cisa.features.connections.columns import Column
from cisa.learning.data.table import Table
from cisa.learning.light.batch import TYPE_COLUMN, Batch
from cisa.learning.light.learning import cluster_feature_sets
from cisa.learning.model.costs import NORMAL
from cisa.learning.model.schema import Condition, Feature, LightModel, Model, Rule
from cisa.records import Array

ANOMALY = "anomaly"
SERVICE = "service"
NAME_PREFIX = "normal:"
MAX_SERVICE_PROFILES = 8  # the remaining services share one more profile
MAX_PROFILE_MODELS = MAX_SERVICE_PROFILES + 1
MIN_PROFILE_ROWS = 50
MAX_PROFILE_FEATURES = 4
TAIL_FRACTION = 0.001  # of a profile's rows that may lie beyond each bound, before the margin
RANGE_MARGIN = 2  # the factor by which a range is widened at both ends
MIN_REJECTED_FRACTION = 0.02  # of the artificial anomalies, which a further feature must reject
ARTIFICIAL_ROW_COUNT = 2000
ANOMALY_ROW_FRACTION = 0.25  # the meta-model's artificial anomalies, relative to its normal rows


class _Profile(NamedTuple):
    selector: Condition  # on the service
    ranges: dict[str, tuple[Condition, ...]]  # for every feature
    feature_names: frozenset[str]  # the selected ones


def has_normal_profiles(model: Model) -> bool:
    return any(name.startswith(NAME_PREFIX) for name in model.light_models)


def _compute_range(name: str, column: Column) -> tuple[Condition, ...]:
    """Return the conditions that nearly all values of `column` satisfy, or none if most are unknown."""
    values = column.values[~np.isnan(column.values)]
    if 2 * len(values) <= len(column.values):
        return ()
    if column.categories is not None:
        codes = np.flatnonzero(np.bincount(values.astype(np.intp)) > TAIL_FRACTION * len(values))
        categories = tuple(column.categories[code] for code in codes)
        return (Condition(name, "in", categories),) if categories else ()
    low, high = np.quantile(values, (TAIL_FRACTION, 1 - TAIL_FRACTION)).tolist()
    upper_bound = Condition(name, "<=", max(high * RANGE_MARGIN, high / RANGE_MARGIN))
    if low == 0:  # Most features are counts or rates, for which a lower bound of 0 rejects nothing.
        return (upper_bound,)
    return Condition(name, ">", min(low * RANGE_MARGIN, low / RANGE_MARGIN)), upper_bound


def _find_violations(conditions: Iterable[Condition], table: Table) -> Array:
    """Return a mask of the rows of `table` with a known value that violates one of `conditions`."""
    is_violation = np.zeros(len(table), np.bool_)
    for condition in conditions:
        values, categories = table.columns[condition.feature]
        if isinstance(condition.value, tuple):
            codes = [code for code, category in enumerate(categories or ()) if category in condition.value]
            holds = np.isin(values, codes) == (condition.operator == "in")
        else:
            holds = (values <= condition.value) == (condition.operator == "<=")
        is_violation |= ~holds & ~np.isnan(values)
    return is_violation


def _generate_artificial_rows(batch: Batch, rows: Array, row_count: int) -> pl.DataFrame:
    """Sample `rows` of `batch`, and replace one feature of each by any distinct value of the batch."""
    rng = np.random.default_rng(0)
    names = [name for name in batch.features if name != SERVICE]
    sample = batch.frame[rng.choice(rows, row_count)]
    replaced_indices = rng.integers(len(names), size=row_count)
    for index, name in enumerate(names):
        values = batch.frame[name].drop_nulls().unique().sort()
        if len(values):
            replacements = values.gather(rng.integers(len(values), size=row_count))
            is_replaced = pl.Series(replaced_indices == index)
            sample = sample.with_columns(replacements.zip_with(is_replaced, sample[name]))
    return sample.with_columns(pl.lit(ANOMALY).alias(TYPE_COLUMN))


def _fit_profile(selector: Condition, batch: Batch, rows: Array, cost_exponent: float) -> _Profile:
    """Select greedily the features whose ranges reject the most other records per unit of cost.

    The other records are artificial anomalies, and the batch's records of other services and of attacks.
    """
    table = batch.table.take_rows(rows)
    ranges = {name: _compute_range(name, column) for name, column in table.columns.items() if name != SERVICE}
    other_rows = np.setdiff1d(np.arange(len(batch.frame)), rows)
    other_rows = np.random.default_rng(0).permutation(other_rows)[:ARTIFICIAL_ROW_COUNT]
    frames = [_generate_artificial_rows(batch, rows, ARTIFICIAL_ROW_COUNT), batch.frame[other_rows]]
    contrast = Batch(pl.concat(frames), batch.features).table
    violations = {name: _find_violations(conditions, contrast) for name, conditions in ranges.items()}
    is_accepted = np.ones(len(contrast), np.bool_)
    selected_names: set[str] = set()
    while len(selected_names) < MAX_PROFILE_FEATURES:
        fractions = {name: float(np.mean(mask & is_accepted)) for name, mask in violations.items()}
        gains = {
            name: fraction / (batch.features[name].cost + 1) ** cost_exponent
            for name, fraction in fractions.items()
            if fraction >= MIN_REJECTED_FRACTION
        }
        if not gains:
            break
        best_name = max(gains, key=gains.__getitem__)
        selected_names.add(best_name)
        is_accepted &= ~violations[best_name]
    return _Profile(selector, ranges, frozenset(selected_names))


def _build_selectors(batch: Batch) -> list[Condition]:
    """Return a condition for each frequent normal service, and one for all other services."""
    services = batch.frame[SERVICE].gather(batch.rows_by_type[NORMAL]).drop_nulls()
    counts = services.value_counts().sort("count", SERVICE, descending=[True, False])
    names = tuple(counts.filter(pl.col("count") >= MIN_PROFILE_ROWS)[SERVICE].head(MAX_SERVICE_PROFILES))
    return [*(Condition(SERVICE, "in", (name,)) for name in names), Condition(SERVICE, "not in", names)]


def _build_light_model(profiles: list[_Profile]) -> LightModel:
    """Build one rule list in which each of `profiles` tests the union of their features."""
    feature_names = sorted(frozenset().union(*(profile.feature_names for profile in profiles)))
    rules = []
    for profile in profiles:
        conditions = (condition for name in feature_names for condition in profile.ranges[name])
        rules.append(Rule((profile.selector, *conditions), (1, 0), 1))
        # If a value is unknown, both rules remain and vote by weight, so the record is normal.
        rules.append(Rule((profile.selector,), (0, 1), TAIL_FRACTION))
    return LightModel((ANOMALY,), (NORMAL, ANOMALY), (*rules, Rule((), (1, 0), 1)))


def _require_service_feature(features: Mapping[str, Feature]) -> None:
    if SERVICE not in features or not features[SERVICE].categorical or len(features) < 2:
        raise CisaError("normal profiles require traffic, or a table with a text column `service`")


def fit_normal_profiles(batch: Batch, min_similarity: float, cost_exponent: float) -> dict[str, LightModel]:
    """Return the light models of the normal rows of `batch`, by names such as "normal:http+1"."""
    _require_service_feature(batch.features)
    normal_rows = batch.rows_by_type[NORMAL]
    profiles = []
    for selector in _build_selectors(batch):
        rows = normal_rows[~_find_violations([selector], batch.table)[normal_rows]]
        if len(rows) >= MIN_PROFILE_ROWS:
            profile = _fit_profile(selector, batch, rows, cost_exponent)
            profiles += [profile] if profile.feature_names else []
    if not profiles:
        raise CisaError(
            f"no normal profile can be learnt from {len(normal_rows):,} normal records; "
            f"one needs {MIN_PROFILE_ROWS} whose features have a limited range"
        )
    light_models = {}
    feature_sets = [profile.feature_names for profile in profiles]
    for indices in cluster_feature_sets(feature_sets, batch.features, min_similarity):
        selector = profiles[indices[0]].selector
        assert isinstance(selector.value, tuple)
        service_name = selector.value[0][:150] if selector.operator == "in" else "*"
        suffix = f"+{len(indices) - 1}" if len(indices) > 1 else ""
        cluster = [profiles[index] for index in indices]
        light_models[f"{NAME_PREFIX}{service_name}{suffix}"] = _build_light_model(cluster)
    return light_models


def generate_anomaly_rows(batch: Batch, light_models: Iterable[LightModel]) -> pl.DataFrame:
    """Return artificial rows outside the profiles of `light_models`, to train the meta-model with."""
    normal_rows = batch.rows_by_type[NORMAL]
    candidates = Batch(_generate_artificial_rows(batch, normal_rows, 8 * len(normal_rows)), batch.features)
    is_rejected = np.any([candidates.predict_classes(light_model) for light_model in light_models], axis=0)
    return candidates.frame.filter(is_rejected).head(int(ANOMALY_ROW_FRACTION * len(normal_rows)))
