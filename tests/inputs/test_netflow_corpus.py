"""The decoder compared with another collector's output, on exports from many vendors."""

import csv
from collections import Counter
from datetime import datetime
from itertools import groupby

from cisa.addresses import format_address
from cisa.records import DAY, ICMP, ICMPV6, SAMPLED, SECOND, TCP, UDP, Outcome, RecordType
from tests.inputs.netflow_exports import decode_exports

# Record fields by column of expected.csv.
COMMON_FIELDS = {"protocol": "proto", "packets": "src_packets", "bytes": "src_bytes"}
PORT_FIELDS = {"src_port": "src_port", "dst_port": "dst_port"}
FIELDS_BY_PROTOCOL = {TCP: PORT_FIELDS | {"tcp_flags": "flags"}, UDP: PORT_FIELDS}
MIKROTIK_OUTSIDE_ADDRESS = "192.168.230.216"
MIKROTIK_CLIENT_BY_SERVER = {
    "192.168.35.143": "10.10.6.11",
    "192.168.128.17": "10.10.8.197",
    "192.168.183.199": "10.10.7.11",
}


def matches_record(row, record):
    """Return whether `row` of expected.csv describes the decoded `record`."""
    if row["src_ip"] == "0.0.0.0" and record["src_hi"]:  # The row has the unused IPv4 fields of an IPv6 flow.
        return int(row["protocol"]) == record["proto"]
    if record["proto"] in (ICMP, ICMPV6) and row["dst_port"]:
        # An ASA stores the echo identifier in the port fields; other exporters store the type and code.
        type_code = int(record["src_port"]) << 8 | int(record["dst_port"])
        if int(row["dst_port"]) not in (0, record["ident"], type_code):
            return False
    fields = COMMON_FIELDS | FIELDS_BY_PROTOCOL.get(record["proto"], {})
    export_time = datetime.fromisoformat(row["export_time"]).timestamp() * SECOND
    return (
        all(int(row[column]) == record[field] for column, field in fields.items() if row[column])
        and row["src_ip"] == format_address(record["src_hi"], record["src_lo"])
        and row["dst_ip"] == format_address(record["dst_hi"], record["dst_lo"])
        and abs(record["time"] - export_time) < 25 * DAY
    )


def decode_files(corpus, *names):
    records, _ = decode_exports([(corpus / "netflow" / f"{name}.dat").read_bytes() for name in names])
    return records


def test_records_match_the_reference_collector(corpus):
    directory = corpus / "netflow"
    table = csv.DictReader((directory / "expected.csv").read_text().splitlines())
    mismatched_cases = []
    row_counts = Counter()
    for (case_name, file_list), group in groupby(table, lambda row: (row["test"], row["files_in_order"])):
        rows = list(group)
        flow_rows = [row for row in rows if row["src_ip"]]
        row_counts.update(row["type"] if row["src_ip"] else "no addresses" for row in rows)
        filenames = file_list.split()
        payloads = [(directory / filename).read_bytes() for filename in filenames]
        # One case has two exporters, which the filenames identify.
        senders = ["192.0.2.2" if "softflowd" in filename else "192.0.2.1" for filename in filenames]
        records, _ = decode_exports(payloads, senders)
        if "YAF" in case_name:  # The table has no rows for the reverse direction of biflows.
            records = records[::2]
        if "IPFIX Mikrotik" in case_name:  # The table has the destination before NAT.
            for row in flow_rows:
                if row["dst_ip"] == MIKROTIK_OUTSIDE_ADDRESS:
                    row["dst_ip"] = MIKROTIK_CLIENT_BY_SERVER[row["src_ip"]]
        if len(records) != len(flow_rows) or not all(map(matches_record, flow_rows, records, strict=True)):
            mismatched_cases.append(case_name)
    assert mismatched_cases == []
    assert row_counts == {"netflow_flow": 365, "no addresses": 61}


def test_v5_records_are_decoded(corpus):
    assert len(decode_files(corpus, "netflow5_test_microtik")) == 30


def test_v5_sampling_interval_marks_records_as_sampled(corpus):
    assert (decode_files(corpus, "netflow5_test_juniper_mx80")["marks"] & SAMPLED).all()


def test_asa_events_are_decoded_as_connections(corpus):
    names = [f"netflow9_test_cisco_asa_2_{suffix}" for suffix in ("tpl_26x", "tpl_27x", "data")]
    records = decode_files(corpus, *names)
    assert set(records[["form", "outcome"]].tolist()) == {
        (RecordType.BIDIRECTIONAL_FLOW, Outcome.PERMITTED),
        (RecordType.BIDIRECTIONAL_FLOW, Outcome.ACCEPTED),
    }
