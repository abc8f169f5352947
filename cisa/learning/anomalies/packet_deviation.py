"""A pattern profile that merges the deviations of a connection's packets into its own deviation vector.

The packets are those that the flow table records in `opening`. Each becomes an audit record whose context is
the service and the two packets before it, so association rules over these records describe their order.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta

from cisa.errors import CisaError
from cisa.features.connections.services import SERVICES, get_service_codes
from cisa.inputs.table.opening import SYMBOL_BITS, SYMBOL_NAMES, unpack_symbols
from cisa.learning.anomalies.episode_deviation import EpisodeProfile
from cisa.learning.anomalies.patterns import Deviations, PatternProfile
from cisa.learning.anomalies.profile import Examples
from cisa.learning.anomalies.rule_deviation import AssociationRule, RuleGrouping, RuleMatrix, mine_rules
from cisa.learning.mining.audit import Audit, build_attribute
from cisa.learning.mining.patterns import Item
from cisa.records import Array, Records

# Per feature: a template that completes "This connection ...".
PACKET_EXPLANATIONS = {
    "syn_error": "has a packet that breaks the normal rule {}",
    "fin_error": "has a packet that breaks the normal rule {}",
    "size_error": "has a packet that breaks the normal rule {}",
    "unfamiliar_packet": "has {}, which no normal pattern has",
}
_SYMBOL_LABELS = ["none", *(SYMBOL_NAMES.get(code, f"code {code}") for code in range(1, 1 << SYMBOL_BITS))]


def _get_packet_feature(consequent: Item) -> str:
    """Return the feature of a rule, by the type of packet that it predicts."""
    packet_name = consequent[1]
    if packet_name.endswith("SYN"):
        return "syn_error"
    return "fin_error" if packet_name.endswith(("FIN", "RST")) else "size_error"


PACKET_GROUPING = RuleGrouping(
    rule_features=("syn_error", "fin_error", "size_error"),
    get_feature=_get_packet_feature,
    unknown_value_feature="unfamiliar_packet",
    context_attributes=("service", "second_previous", "previous"),
)


class _Packets(NamedTuple):
    audit: Audit
    connection_rows: Array  # per packet, ascending


def _extract_packets(connections: Records) -> _Packets:
    symbols = unpack_symbols(connections["opening"])
    rows, columns = np.nonzero(symbols)
    padded_symbols = np.pad(symbols, ((0, 0), (2, 0)))
    attributes = {
        "service": build_attribute(get_service_codes(connections)[rows], SERVICES),
        "second_previous": build_attribute(padded_symbols[rows, columns], _SYMBOL_LABELS),
        "previous": build_attribute(padded_symbols[rows, columns + 1], _SYMBOL_LABELS),
        "packet": build_attribute(symbols[rows, columns], _SYMBOL_LABELS),
    }
    return _Packets(Audit(None, attributes), rows)


class PacketPatternProfile(PatternProfile, frozen=True, tag="packets"):
    packet_rules: Annotated[tuple[AssociationRule, ...], Meta(max_length=4096)]

    def __post_init__(self) -> None:
        if self.episodes is None:
            raise ValueError("`habits` must not be null in a model of packets")
        super().__post_init__()
        _ = self._packet_matrix  # Build it now, so that invalid rules fail at load time.

    @cached_property
    def _packet_matrix(self) -> RuleMatrix:
        return RuleMatrix(self.packet_rules, PACKET_GROUPING)

    def format_summary(self) -> str:
        rule_count = sum(bool(rule.antecedent) for rule in self.packet_rules)
        return f"{rule_count:,} rules of packets, {super().format_summary()}"

    @classmethod
    def _create_without_tails(
        cls, normal_examples: Examples, rules: tuple[AssociationRule, ...], episodes: EpisodeProfile | None
    ) -> Self:
        connections = normal_examples.connections
        if connections is None or not connections["opening"].any():
            raise CisaError("a model of packets requires a capture; for other data use --anomaly patterns")
        return cls(rules, episodes, {}, mine_rules(_extract_packets(connections).audit, PACKET_GROUPING))

    def _get_feature_names(self) -> list[str]:
        return [*super()._get_feature_names(), *PACKET_EXPLANATIONS]

    def _compute_deviations(self, examples: Examples, run_lengths: Mapping[str, Array]) -> Deviations:
        """Sum the deviations of each connection's packets. They are 0 for a record from a log."""
        assert examples.connections is not None
        connection_deviations = super()._compute_deviations(examples, run_lengths)
        audit, connection_rows = _extract_packets(examples.connections)
        packet_values = self._packet_matrix.compute_deviations(audit)
        sums = {
            feature: np.bincount(connection_rows, values, len(examples)).round(4)
            for feature, values in packet_values.items()
        }

        def explain(row: int, feature: str) -> str:
            if feature not in PACKET_EXPLANATIONS:
                return connection_deviations.explain(row, feature)
            start, stop = np.searchsorted(connection_rows, (row, row + 1))
            if start == stop:
                return "is unlike the normal traffic"
            packet_index = int(start + packet_values[feature][start:stop].argmax())
            description = self._packet_matrix.describe_deviation(audit, packet_index, feature)
            return PACKET_EXPLANATIONS[feature].format(description)

        return Deviations(connection_deviations.values | sums, explain)
