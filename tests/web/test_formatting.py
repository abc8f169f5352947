import pytest

from cisa.algorithms.clusters.space import FEATURES
from cisa.web.formatting import split_addresses
from cisa.web.monitors import locate_source


@pytest.mark.parametrize(
    ("text", "expected_addresses"),
    [
        ("Tried 22/tcp on 254 hosts of 10.2.0.0/24, such as 10.2.0.4.", ["10.2.0.0/24", "10.2.0.4"]),
        ("10.0.0.5:22/tcp 10.0.0.6/icmp [2001:db8::1]:22/tcp", ["10.0.0.5", "10.0.0.6", "2001:db8::1"]),
        ("from 2001:db8::/64 to 2001:db8::5.", ["2001:db8::/64", "2001:db8::5"]),
        ("at 15:40:00, version 1.2.3.4.5, 999.1.1.1, std::bad_alloc", []),
    ],
)
def test_addresses_are_found_in_text(text, expected_addresses):
    parts = list(split_addresses(text))
    assert "".join(part for part, _ in parts) == text
    assert [part for part, is_address in parts if is_address] == expected_addresses


@pytest.mark.parametrize(
    ("source", "feature_value", "expected_id"),
    [("192.0.2.1", 1e6, 7), ("192.0.2.2", 0, 7), ("192.0.2.2", 1e6, 0)],
)
def test_an_opinion_on_a_dissolved_cluster_is_replaced(source, feature_value, expected_id):
    cluster = {"id": 7, "members": "192.0.2.1", **dict.fromkeys(FEATURES, 0.1)}
    opinion = {"algorithm": "clusters", "class": "clustered", "reason": "cluster 3"}
    verdict = {"source": source, "features": dict.fromkeys(FEATURES, feature_value), "opinions": [opinion]}
    located, cluster_id = locate_source(verdict, {"points": [], "clusters": [cluster], "radius": 0.5})
    assert cluster_id == expected_id
    assert ("cluster 7" if expected_id else "Too few") in located["opinions"][0]["reason"]
