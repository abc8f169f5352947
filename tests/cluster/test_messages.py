import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cisa.addresses import split_address
from cisa.bus.partitions import compute_partitions
from cisa.cluster.nats.layout import PartitionAssignment
from cisa.cluster.nats.packing import pack_records, unpack_records
from cisa.cluster.nats.schema import BatchPart, MessageRejectedError, decode_message, encode_message
from cisa.records import RECORD
from tests.cluster.support import generate_connections
from tests.support import ENVIRONMENT, ROOT, TIMEOUT_SECONDS, run_cli


def round_trip_parts(records):
    """Return the parts of `records` by partition, after encoding and decoding."""
    parts = {}
    for partition, packed in pack_records(records).items():
        data = encode_message(BatchPart("input", "session", 1, 0xFFFF, 0, 0, True, False, *packed))
        parts[partition] = decode_message(data, BatchPart)
    return parts


@given(
    st.integers(1, 300),
    st.integers(0, 9),
    st.sets(st.integers(0, 15), min_size=1),
    st.sets(st.sampled_from(RECORD.names)),
)
def test_any_subset_of_partitions_unpacks_in_the_original_order(count, seed, owned, constant_fields):
    records = generate_connections(count, seed)
    for name in constant_fields:
        records[name] = records[name][0]
    expected_records = records[np.isin(compute_partitions(records["src_hi"], records["src_lo"]), list(owned))]
    parts = {partition: part for partition, part in round_trip_parts(records).items() if partition in owned}
    assert (unpack_records(parts, 0).tobytes() if parts else b"") == expected_records.tobytes()


def get_partitions(*addresses):
    high_words, low_words = zip(*map(split_address, addresses), strict=True)
    return compute_partitions(high_words, low_words).tolist()


def test_partition_hash_is_stable():
    """Stored checkpoints depend on these values."""
    assert get_partitions("192.0.2.1", "192.0.2.2", "10.0.0.1", "2001:db8::1") == [5, 13, 14, 10]


def test_addresses_of_one_ipv6_prefix_share_a_partition():
    assert len(set(get_partitions("2001:db8:1::", "2001:db8:1::1", "2001:db8:1:0:ffff::9"))) == 1


@pytest.mark.parametrize("pattern", ["10.0.{}.{}", "10.{}.{}.1", "2001:db8:{}:{}::1"])
def test_addresses_are_distributed_evenly(pattern):
    addresses = [pattern.format(high, low) for high in range(16) for low in range(250)]
    assert np.bincount(get_partitions(*addresses), minlength=16).min() > 190


@pytest.mark.parametrize(
    ("field", "value"), [("outcome", 7), ("form", 9), ("time", 1 << 62), ("count", 0), ("duration", np.nan)]
)
def test_invalid_connection_is_dropped(field, value):
    records = generate_connections(40)
    records[field][5] = value
    assert unpack_records(round_trip_parts(records), 0).tobytes() == np.delete(records, 5).tobytes()


def test_newer_version_is_not_reported_as_malformed():
    with pytest.raises(MessageRejectedError, match="newer version"):
        decode_message(
            encode_message("a body that this release does not know").replace(b"version\x01", b"version\x02"),
            BatchPart,
        )


def test_corrupt_messages_cause_no_crash_and_stay_within_resource_limits():
    pytest.importorskip("nats")
    command = [sys.executable, "-m", "tests.cluster.fuzz", "400"]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=ENVIRONMENT, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr
    sent_count, accepted, failures = map(int, result.stdout.split())
    assert sent_count / 20 < accepted < sent_count / 2
    assert failures == 0


@pytest.mark.parametrize(
    ("text", "shared", "expected"),
    [
        (None, None, "0-15,shared"),
        ("8-15", None, "8-15"),
        (" 4 - 6, 0,5", None, "0,4-6,shared"),
        ("none", None, "shared"),
        ("0-7", False, "0-7"),
    ],
)
def test_partition_assignment_is_parsed(text, shared, expected):
    assert str(PartitionAssignment.from_options(text, shared)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--role worker", "go together"),
        ("--bus http://127.0.0.1:1 --role worker", "must look like"),
        ("--bus nats://127.0.0.1:1 --role worker --partitions 9-16", "from 0 to 15"),
        ("--bus nats://127.0.0.1:1 --role console --follow x", "go to a sensor"),
    ],
)
def test_invalid_options_are_usage_errors(arguments, message):
    result = run_cli("run", *arguments.split(), env=ENVIRONMENT | {"COLUMNS": "200"})
    assert result.returncode == 2
    assert message in result.stderr


def test_one_process_imports_nothing_of_nats():
    script = "import sys, cisa.cli.app, cisa.daemon.service\n"
    script += "print({'nats', 'cisa.cluster.nats'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT) == b"set()\n"
