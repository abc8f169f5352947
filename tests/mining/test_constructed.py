"""Constructed features, and the file that defines them."""

import numpy as np
import pytest

from cisa.errors import CisaError
from cisa.features.connections.definitions import Definition
from cisa.features.connections.services import SERVICE_KEY_COUNT, format_service_key, parse_service_key
from cisa.learning.data.traffic import build_traffic_table
from cisa.learning.mining.construction import construct_features
from cisa.learning.mining.feature_file import append_features, read_features
from cisa.learning.mining.patterns import Focus, Pattern
from cisa.records import FIN, SECOND, Outcome
from cisa.synthetic.office import generate_office_traffic
from cisa.synthetic.scenarios import generate_spoofed_syns
from cisa.synthetic.traffic import build_sessions, packets
from tests.mining.scenarios import build_events

DEFINITIONS = {
    "to_host": Definition("count", ("dst_host",), 2),
    "same_service": Definition("percent", ("dst_host",), 2, share=("service",)),
    "failed": Definition("percent", ("src_host",), 30, flag=("S0", "REJ")),
    "web": Definition("count", ("src_host", "dst_host"), 60, service=("http", "443/tcp")),
    "total": Definition("count", (), 0.5),
    "sent": Definition("average", ("src_host", "service"), 60, of="src_bytes"),
}


def build_table(*traffic, batch_count=1):
    return build_traffic_table(
        build_events(*traffic, batch_count=batch_count), 3, ("count", "same_srv_rate"), DEFINITIONS
    )


def test_counts_and_percentages_agree_with_brute_force_and_with_the_catalogue():
    rng = np.random.default_rng(0)
    table, connections = build_table(
        generate_office_traffic(rng, 300, 100), generate_spoofed_syns(rng, 200, 20)
    )
    values = {name: column.values for name, column in table.columns.items()}
    assert (values["to_host"] == values["count"]).all()
    assert (values["same_service"] == np.rint(100 * values["same_srv_rate"])).all()
    for row, connection in enumerate(connections):
        earlier = connections[: row + 1]
        age_seconds = (connection["time"] - earlier["time"]) / SECOND
        same_source = earlier["src_lo"] == connection["src_lo"]
        same_target = earlier["dst_lo"] == connection["dst_lo"]
        failed = np.isin(earlier["outcome"], (Outcome.UNANSWERED, Outcome.REFUSED))[
            same_source & (age_seconds <= 30)
        ]
        assert values["failed"][row] == np.floor(100 * failed.sum() / len(failed) + 0.5)
        assert values["web"][row] == np.sum(
            same_source & same_target & (age_seconds <= 60) & (earlier["dst_port"] != 53)
        )
        assert values["total"][row] == np.sum(age_seconds <= 0.5)


def test_average_covers_the_connections_in_its_window():
    syns = packets([0, 10, 20, 75], "10.0.0.1", "10.0.0.2", 40000 + np.arange(4), 80)
    table, connections = build_table(build_sessions(syns, np.array([100, 200, 600, 1000])))
    header_bytes = connections["src_bytes"][0] - 100
    assert (table.columns["sent"].values - header_bytes).tolist() == [100, 150, 300, 800]


def test_values_do_not_depend_on_batches_even_if_connections_never_close():
    rng = np.random.default_rng(1)
    traffic = generate_office_traffic(rng, 600, 400)
    traffic = traffic[(traffic["flags"] & FIN == 0) | (rng.random(len(traffic)) < 0.7)]
    unbatched, _ = build_table(traffic)
    batched, _ = build_table(traffic, batch_count=150)
    for name in DEFINITIONS:
        assert np.array_equal(unbatched.columns[name].values, batched.columns[name].values), name


def test_service_keys_round_trip_through_text():
    keys = [
        *range(0, SERVICE_KEY_COUNT, 997),
        *(table << 16 | port for table in range(5) for port in range(140)),
    ]
    assert [parse_service_key(format_service_key(key)) for key in keys] == keys


def test_appending_features_preserves_user_edits(tmp_path):
    def build_features(flag):
        itemset = (("service", "http"), ("flag", flag))
        return construct_features(
            [Pattern((itemset,) * 3, Focus(("service",), ("dst_host",), 2.0), 9, 0.1, 0.9)]
        )

    path = tmp_path / "features.toml"
    assert append_features(path, build_features("S0")) == 3
    edited = (
        path.read_text().replace("proposed", "rejected", 1).replace("dst_host_2s_percent_S0", "half_open")
    )
    path.write_text(edited + '[features.mine] # ours\noperator = "count"\nsame = "src_host"\nseconds = 5')
    assert append_features(path, build_features("S0") | build_features("REJ")) == 1
    assert path.read_text().startswith(edited)
    assert {name: entry.status for name, entry in read_features(path).items()} == {
        "dst_host_2s_count": "rejected",
        "dst_host_2s_percent_same_service": "proposed",
        "half_open": "proposed",
        "mine": "accepted",
        "dst_host_2s_percent_REJ": "proposed",
    }


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a", 'operator = "average"', "features.a: an average needs `of`"),
        ("a", 'operator = "percent"', "always 100"),
        ("a", 'operator = "sum"', "features.a.operator"),
        ("a", 'operator = "count"\nflags = ["S0"]', "nearest valid one is `flag`"),
        ("a", 'operator = "count"\nservice = ["web"]', "'web' is not a service"),
        ("count", 'operator = "count"', "the catalogue has a feature of this name"),
        ('"<b>"', 'operator = "count"', "a name is a letter"),
    ],
)
def test_invalid_feature_file_raises_a_specific_error(tmp_path, name, lines, message):
    path = tmp_path / "features.toml"
    path.write_text(f'[features.{name}]\nsame = ["dst_host"]\nseconds = 2\n{lines}\n')
    with pytest.raises(CisaError, match=message):
        read_features(path)
