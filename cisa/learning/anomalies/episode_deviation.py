"""Deviation of a connection's run from the frequent episodes of normal traffic.

A run is the connection and the earlier ones in a time window that share certain attributes with it.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, get_args

import numpy as np
from msgspec import Meta, field

from cisa.features.connections.catalogue import ConnectionFeatures
from cisa.features.connections.definitions import Definition, Flag
from cisa.learning.mining.audit import INDICATOR_ATTRIBUTES, NUMERIC_ATTRIBUTES, Attribute, Audit
from cisa.learning.mining.episodes import mine_episode_rules
from cisa.learning.mining.patterns import Focus, SearchSettings
from cisa.learning.model.schema import ModelStruct, Name, UnitInterval
from cisa.records import Array

# Per feature: a template that completes "This connection ..." and takes the run length.
EPISODE_EXPLANATIONS = {
    "target_errors": "is one of {:.0f} like it to one target in 2 s, which is no normal episode",
    "source_errors": "is one of {:.0f} like it from one source in 60 s, which is no normal episode",
    "intensity": "is one of {:.0f} to that host and service in 60 s, more than a source usually makes",
}
_FOCUS_BY_FEATURE = {
    "target_errors": Focus(("service",), ("dst_host",), 2),
    "source_errors": Focus(("service",), ("src_host",), 60),
    "intensity": Focus(("service",), ("src_host", "dst_host"), 60),
}
_ERROR_FEATURES = ("target_errors", "source_errors")
_BASELINE_QUANTILE = 0.99  # of a service's run lengths


def _define_count(focus: Focus, *extra_attributes: str, flag: Flag | None = None) -> Definition:
    shared_attributes: Any = (*focus.reference, *extra_attributes)
    return Definition("count", shared_attributes, focus.seconds, flag=(flag,) if flag else ())


RUN_LENGTH_DEFINITIONS = {
    f"{feature}_{flag}": _define_count(_FOCUS_BY_FEATURE[feature], flag=flag)
    for feature in _ERROR_FEATURES
    for flag in get_args(Flag)
}
RUN_LENGTH_DEFINITIONS["intensity"] = _define_count(_FOCUS_BY_FEATURE["intensity"], "service")


def compute_run_lengths(batch: ConnectionFeatures) -> dict[str, Array]:
    """Return each connection's run length per feature. `batch` must provide `RUN_LENGTH_DEFINITIONS`."""
    rows = np.arange(len(batch))
    run_lengths = {feature: np.zeros(len(batch)) for feature in _ERROR_FEATURES}
    run_lengths["intensity"] = batch.fetch_column("intensity", rows).values
    flag_codes, flags = batch.fetch_column("flag", rows)
    for code, flag in enumerate(flags or ()):
        if flag in get_args(Flag) and len(flag_rows := rows[flag_codes == code]):
            for feature in _ERROR_FEATURES:
                run_lengths[feature][flag_rows] = batch.fetch_column(f"{feature}_{flag}", flag_rows).values
    return {feature: np.nan_to_num(lengths) for feature, lengths in run_lengths.items()}


def _map_values(attribute: Attribute, mapping: Mapping[str, float], default: float) -> Array:
    """Look up each record's value of `attribute` in `mapping`, with `default` for those that it lacks."""
    values_by_code = np.full(attribute.size + 1, float(default))
    for name, value in mapping.items():
        if (code := attribute.find_code(name)) is not None:
            values_by_code[code] = value
    return np.asarray(values_by_code[attribute.codes])


class EpisodeProfile(ModelStruct, frozen=True):
    """Statistics of the frequent episodes of normal traffic."""

    episode_count: int = field(name="episodes")
    # Per error feature and flag: the weight of the episodes that end in the flag, divided by the maximum.
    flag_weights: dict[str, dict[Name, UnitInterval]] = field(name="endings")
    # The baseline run length of each service that has episodes, and of all other services.
    baseline_run_lengths: dict[Name, Annotated[float, Meta(ge=1)]] = field(name="runs")
    default_run_length: Annotated[float, Meta(ge=1)] = field(name="other_runs")

    def compute_deviations(self, audit: Audit, run_lengths: Mapping[str, Array]) -> dict[str, Array]:
        """Return each connection's deviation per feature.

        Error deviations grow with the run, since each earlier connection in it could have matched an episode.
        """
        deviations = {}
        for feature in _ERROR_FEATURES:
            weights = _map_values(audit.attributes["flag"], self.flag_weights.get(feature, {}), 0)
            deviations[feature] = (1 - weights) * np.maximum(run_lengths[feature] - 1, 0)
        service = audit.attributes["service"]
        baselines = _map_values(service, self.baseline_run_lengths, self.default_run_length)
        deviations["intensity"] = np.maximum(run_lengths["intensity"] / baselines - 1, 0)
        return deviations


def build_episode_profile(audit: Audit, run_lengths: Mapping[str, Array]) -> EpisodeProfile:
    """Mine the episodes of the normal connections in `audit`, and summarise them."""
    attributes = {
        name: attribute
        for name, attribute in audit.attributes.items()
        if name not in (*NUMERIC_ATTRIBUTES, *INDICATOR_ATTRIBUTES)
    }
    search = SearchSettings(tuple(_FOCUS_BY_FEATURE.values()), 0.002, confidence=0)
    episodes = mine_episode_rules(Audit(audit.time, attributes), search)
    flag_weights = {}
    for feature in _ERROR_FEATURES:
        weights: dict[str, float] = defaultdict(float)
        for episode in episodes:
            if episode.focus == _FOCUS_BY_FEATURE[feature]:
                last_flag = dict(episode.itemsets[-1])["flag"]
                weights[last_flag] += episode.confidence * episode.support
        flag_weights[feature] = {flag: weight / max(weights.values()) for flag, weight in weights.items()}

    def compute_baseline(row_mask: Array) -> float:
        lengths = np.append(run_lengths["intensity"][row_mask], 1)
        return float(np.quantile(lengths, _BASELINE_QUANTILE).clip(min=1))

    service = audit.attributes["service"]
    repeated_services = {
        dict(episode.itemsets[0])["service"]
        for episode in episodes
        if episode.focus == _FOCUS_BY_FEATURE["intensity"] and episode.repeats
    }
    baselines = {
        name: compute_baseline(service.codes == service.find_code(name)) for name in sorted(repeated_services)
    }
    default_baseline = compute_baseline(_map_values(service, baselines, 0) == 0)
    return EpisodeProfile(len(episodes), flag_weights, baselines, default_baseline)
