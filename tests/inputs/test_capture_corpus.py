"""Comparison of the decoder with tshark's output on third-party captures."""

import csv
from collections import Counter
from decimal import Decimal

from cisa.addresses import format_address
from cisa.inputs.packets.capture import CaptureReader
from cisa.records import HAS_FLAGS, ICMP, ICMPV6, TCP, UDP, RecordType, drop_address_resolution

PROTOCOLS = {"tcp": TCP, "udp": UDP, "icmp": ICMP, "icmpv6": ICMPV6}


def get_innermost_value(row, field):
    return row[field].split("|")[-1]


def parse_tshark_row(row):
    """Return tshark's fields for the frame's innermost packet, or the reason why it yields no record."""
    layers = row["frame.protocols"].split(":")
    ip_indices = [index for index, layer in enumerate(layers) if layer in ("ip", "ipv6")]
    if not ip_indices:
        return "no IP"
    family, *upper_layers = layers[ip_indices[-1] :]
    if "eth" in upper_layers:
        return "no IP in the tunnel"
    upper_layers = [layer for layer in upper_layers if not layer.startswith("ipv6.")]
    if upper_layers == ["data"] and "vntag" not in layers:  # tshark lacks a dissector for the vntag capture.
        return "later fragment"
    packet = {
        "src": get_innermost_value(row, f"{family}.src"),
        "dst": get_innermost_value(row, f"{family}.dst"),
    }
    packet["quoted"] = layers[ip_indices[-1] - 1] in ("icmp", "icmpv6")
    if not packet["dst"]:  # tshark does not dissect one IPv6 packet that has no payload
        del packet["dst"]
    if row["frame.time_epoch"] and float(row["frame.time_epoch"]) < 2**32:
        packet["time"] = int(Decimal(row["frame.time_epoch"]) * 10**6)
    name = upper_layers[0] if upper_layers else None
    if name in PROTOCOLS:
        packet["proto"] = PROTOCOLS[name]
    if name in ("tcp", "udp"):
        packet["src_port"] = int(get_innermost_value(row, f"{name}.srcport"))
        packet["dst_port"] = int(get_innermost_value(row, f"{name}.dstport"))
    if name == "tcp":
        packet["flags"] = int(get_innermost_value(row, "tcp.flags"), 16) & 0xFF
    if name in ("icmp", "icmpv6"):
        packet["src_port"] = int(get_innermost_value(row, f"{name}.type"))
    return packet


def convert_record(record):
    packet = {name: int(record[name]) for name in ("time", "proto", "src_port", "dst_port")}
    packet["src"] = format_address(record["src_hi"], record["src_lo"])
    packet["dst"] = format_address(record["dst_hi"], record["dst_lo"])
    packet["flags"] = int(record["flags"]) if record["marks"] & HAS_FLAGS else None
    packet["quoted"] = record["form"] == RecordType.ICMP_EMBEDDED
    return packet


def test_every_row_agrees_with_tshark(corpus):
    tables = sorted((corpus / "capture-formats").rglob("*.tshark.csv"))
    skip_reasons = Counter()
    mismatches = []
    compared_count = 0
    for table in tables:
        reader = CaptureReader()
        capture = table.with_name(table.name.removesuffix(".tshark.csv"))
        records, _ = reader.parse_records(memoryview(capture.read_bytes()), True)
        records = drop_address_resolution(records)
        rows = [parse_tshark_row(row) for row in csv.DictReader(table.read_text().splitlines())]
        skip_reasons.update(row for row in rows if isinstance(row, str))
        expected = [row for row in rows if isinstance(row, dict)]
        compared_count += len(expected)
        pairs = zip(expected, map(convert_record, records), strict=False)
        differing = [
            (expected_fields, actual_fields)
            for expected_fields, actual_fields in pairs
            if not expected_fields.items() <= actual_fields.items()
        ]
        if differing or len(records) != len(expected):
            mismatches.append((capture.name, len(expected), len(records), differing[:1], reader.stats))
    assert mismatches == []
    assert (len(tables), compared_count) == (122, 3308)
    assert skip_reasons == {"no IP": 138, "no IP in the tunnel": 12, "later fragment": 120}
