import math
import random
import re

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from cisa.bus.messages import Attention, Finding
from cisa.bus.validation import (
    MAX_FEATURE_DEPTH,
    MAX_FEATURES_SIZE,
    MAX_REASON_LENGTH,
    MAX_TIME,
    MIN_TIME,
    encode_algorithm_state,
    normalize_attention,
    normalize_finding,
    normalize_monitor,
)
from cisa.records import RECORD

FINDING = Finding(subject="192.0.2.1", label="scan", reason="", confidence=1, first_seen=0, last_seen=0)


def build_nested_features(depth):
    value = 0
    for _ in range(depth):
        value = {"key": value}
    return value


def build_cyclic_list():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "fields",
    [
        {"subject": "2001:db8::1/64"},
        {"members": ("192.0.2.1", "10.0.0.0/8", "2001:db8::1")},
        {"first_seen": MIN_TIME, "last_seen": MAX_TIME},
        {"dest_ip": "192.0.2.2", "dest_port": 65535},
        {"features": {"attempts": 3, "ports": [22, 23], "rows": [{"rate": 0.5, "name": None}]}},
        {"features": build_nested_features(MAX_FEATURE_DEPTH)},
    ],
)
def test_a_valid_finding_is_unchanged(fields):
    finding = replace(FINDING, **fields)
    assert normalize_finding(finding) == finding


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("confidence", np.float32(0.5), 0.5),
        ("confidence", 7, 1.0),
        ("first_seen", np.int64(5), 5),
        ("last_seen", 1.75e15, 1_750_000_000_000_000),
        ("dest_port", np.uint16(22), 22),
        ("reached", np.True_, True),
        ("label", np.str_("odd"), "odd"),
        ("members", np.array(["192.0.2.1"]), ("192.0.2.1",)),
        ("modifiers", ["slow"], ("slow",)),
        (
            "features",
            {22: np.arange(2), "a": {np.int8(1)}, "b": math.nan},
            {"22": [0, 1], "a": [1], "b": None},
        ),
    ],
)
def test_numpy_values_become_built_in_types(field, value, expected):
    actual = getattr(normalize_finding(replace(FINDING, **{field: value})), field)
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize(
    ("field", "value", "expected_text"),
    [
        ("subject", "somebody", "'somebody'"),
        ("subject", "fe80::1%eth0", "'fe80::1%eth0'"),
        ("subject", "192.0.2.0/33", "'192.0.2.0/33'"),
        ("members", ("192.0.2.1", "192.0.2"), "'192.0.2'"),
        ("members", "192.0.2.1", "'192.0.2.1'"),
        ("dest_ip", "10.0.0.0/8", "'10.0.0.0/8'"),
        ("dest_ip", 167772161, "167772161"),
        ("dest_port", 65536, "65536"),
        ("first_seen", MIN_TIME - 1, str(MIN_TIME - 1)),
        ("first_seen", 1750000000.25, "1750000000.25"),
        ("last_seen", MAX_TIME + 1, str(MAX_TIME + 1)),
        ("level", 5, "5"),
        ("kind", "host", "'host'"),
        ("severity", "critical", "'critical'"),
        ("confidence", math.nan, "nan"),
        ("reason", None, "None"),
        ("reason", "\ud800", "ud800"),
        pytest.param("reason", "x" * (MAX_REASON_LENGTH + 1), "xxx", id="long reason"),
        ("features", {"attempts": "many"}, "'many'"),
        ("features", {"payload": b"x"}, "b'x'"),
        ("features", {"address": 1 << 127}, "128 bits"),
        ("features", {"rows": [0] * MAX_FEATURES_SIZE}, "[0, 0"),
        ("features", {"rows": build_cyclic_list()}, "[[["),
        ("features", build_nested_features(MAX_FEATURE_DEPTH + 1), "{'key'"),
    ],
)
def test_the_error_names_the_field_and_its_value(field, value, expected_text):
    with pytest.raises(ValueError, match=rf"^finding\.{field}\b.*got .*{re.escape(expected_text)}"):
        normalize_finding(replace(FINDING, **{field: value}))


def test_every_accepted_finding_survives_the_database_and_the_cluster_encodings():
    scalars = [None, True, -1, 3, 2.0, 0.5, math.inf, math.nan, 1 << 64, 10**400, "", "low", "\udc00", "::1"]
    scalars += [
        b"x",
        object(),
        1j,
        np.float16(1),
        np.longdouble(2),
        np.uint64(2**64 - 1),
        np.datetime64(0, "s"),
    ]
    scalars += [np.array(1), np.array(None), np.zeros((2, 2)), np.zeros(1, RECORD), np.timedelta64(1, "ns")]
    values = [*scalars, *([value] for value in scalars), *({"attempts": value} for value in scalars)]
    values += [{"key": (value,)} for value in scalars]
    rng = random.Random(0)
    accepted_count = 0
    for _ in range(10_000):
        fields = {rng.choice(Finding.__struct_fields__): rng.choice(values)}
        try:
            finding = normalize_finding(replace(FINDING, **fields))
        except ValueError:
            continue
        accepted_count += 1
        for codec in (msgspec.json, msgspec.msgpack):
            assert codec.decode(codec.encode(finding), type=Finding) == finding
    assert accepted_count > 300


def test_attention_requires_connection_records():
    records = np.zeros(3, RECORD)
    assert len(normalize_attention(Attention(records[0])).records) == 1
    assert not np.shares_memory(normalize_attention(Attention(records)).records, records)
    with pytest.raises(ValueError, match=r"attention\.records"):
        normalize_attention(Attention(np.zeros(3)))


def test_a_monitor_must_be_a_dictionary_of_json_values():
    assert repr(normalize_monitor({"count": np.int64(2)})) == "{'count': 2}"
    with pytest.raises(ValueError, match="`monitor` must be a dict"):
        normalize_monitor([1])


@pytest.mark.parametrize("state", [1 << 127, object(), "\ud800", build_cyclic_list(), np.array([None])])
def test_a_state_that_cannot_be_stored_is_rejected(state):
    with pytest.raises(ValueError, match="`save` cannot be stored"):
        encode_algorithm_state(state, verify=True)
