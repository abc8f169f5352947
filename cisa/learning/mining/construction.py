"""Construction of window features from frequent episodes."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

from cisa.features.connections.definitions import Definition
from cisa.learning.mining.audit import NUMERIC_ATTRIBUTES
from cisa.learning.mining.patterns import Focus, Pattern


class ConstructedFeature(NamedTuple):
    definition: Definition
    pattern: Pattern  # the first episode that produced `definition`


def iter_definitions(pattern: Pattern, focus: Focus) -> Iterator[Definition]:
    """Yield the features that measure the episode `pattern`.

    A flag is tested for its value. A service is tested only for equality with that of the current
    connection, because any service can be attacked.
    """
    # `Definition` takes Literal types, whereas patterns hold the same values as `str`.
    reference = cast(Any, focus.reference)
    yield Definition("count", reference, focus.seconds)
    for name, value in pattern.itemsets[0]:
        if name in focus.axis and name not in focus.reference:
            yield Definition("percent", reference, focus.seconds, share=(cast(Any, name),))
        elif name in NUMERIC_ATTRIBUTES:
            yield Definition("average", reference, focus.seconds, of=cast(Any, name))
        elif name == "flag" and all((name, value) in itemset for itemset in pattern.itemsets):
            yield Definition("percent", reference, focus.seconds, flag=(cast(Any, value),))


def format_feature_name(definition: Definition) -> str:
    """Return a name such as "dst_host_2s_percent_same_service"."""
    reference = "_".join(definition.same) or "any"
    window = f"{definition.seconds:f}".rstrip("0").rstrip(".").replace(".", "p") + "s"
    parts = [reference, window, definition.operator]
    parts += [f"same_{attribute}" for attribute in definition.share]
    parts += definition.flag
    if definition.of:
        parts.append(definition.of)
    return "_".join(parts)


def construct_features(patterns: Iterable[Pattern]) -> dict[str, ConstructedFeature]:
    """Return the features of the episodes among `patterns`, by name."""
    features: dict[str, ConstructedFeature] = {}
    for pattern in patterns:
        if pattern.focus:
            for definition in iter_definitions(pattern, pattern.focus):
                features.setdefault(format_feature_name(definition), ConstructedFeature(definition, pattern))
    return features
