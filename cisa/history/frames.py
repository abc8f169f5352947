"""Conversions between records and polars frames."""

from collections.abc import Iterable

import numpy as np
lazy import polars as pl

from cisa.addresses import format_address, get_protocol_name
from cisa.records import (
    HAS_DURATION,
    HAS_VOLUME,
    ICMP,
    ICMPV6,
    IPV4_MAPPED,
    NO_EVIDENCE,
    RECORD,
    RECORD_FIELDS,
    REVISION,
    SCTP,
    TCP,
    UDP,
    Array,
    Outcome,
    Records,
)

STORED_COLUMNS = tuple(name for name, _ in RECORD_FIELDS)

# Lookup tables, indexed by `Outcome`, protocol number and octet.
_OUTCOME_DETAILS = [outcome.name.lower() for outcome in Outcome]
_OUTCOME_NAMES = ["unknown", "unknown", "failed", "failed", "failed", "accepted", "accepted"]
_PROTOCOL_NAMES = [get_protocol_name(proto) for proto in range(256)]
_OCTET_STRINGS = [str(octet) for octet in range(256)]


def build_stored_frame(records: Records | None, columns: Iterable[str] = STORED_COLUMNS) -> pl.DataFrame:
    """Copy the fields `columns` of `records` to a frame, which is empty for None."""
    if records is None:
        records = np.empty(0, RECORD)
    return pl.DataFrame({name: records[name].copy() for name in columns})


def convert_to_records(stored_frame: pl.DataFrame) -> Records:
    records = np.zeros(len(stored_frame), RECORD)
    for column in stored_frame:
        records[column.name] = column.to_numpy()
    return records


def _format_addresses(hi: Array, lo: Array) -> pl.Series:
    """Format all addresses as IPv4 in one vectorized pass, then replace those that are IPv6."""
    octets = [pl.Series(_OCTET_STRINGS).gather(lo >> shift & 0xFF) for shift in (24, 16, 8, 0)]
    addresses = pl.select(pl.concat_str(octets, separator=".")).to_series()
    ipv6_indices = np.flatnonzero((hi != 0) | (lo >> 32 != IPV4_MAPPED >> 32))
    if not len(ipv6_indices):
        return addresses
    ipv6_addresses = list(
        map(format_address, hi[ipv6_indices].tolist(), lo[ipv6_indices].tolist(), strict=True)
    )
    return addresses.scatter(ipv6_indices, ipv6_addresses)


def _build_nullable_series(values: Array, is_valid: Array) -> pl.Series:
    return pl.Series(values.copy()).set(pl.Series(~is_valid), None)


def build_connection_frame(records: Records) -> pl.DataFrame:
    """Return `records` with the columns that users see, such as those of `cisa connections --json`."""
    has_ports = np.isin(records["proto"], (TCP, UDP, SCTP))
    is_icmp = np.isin(records["proto"], (ICMP, ICMPV6))
    times = pl.Series(records["time"].copy()).cast(pl.Datetime("us"))
    has_bytes = records["marks"] & HAS_VOLUME != 0
    has_packets = has_bytes & (records["src_packets"] | records["dst_packets"] != 0)
    durations = records["duration"].astype(np.float64).round(6)
    outcomes = records["outcome"].astype(np.uint32)
    return pl.DataFrame(
        {
            "time": times.dt.strftime("%Y-%m-%dT%H:%M:%S%.6f+00:00"),
            "src_ip": _format_addresses(records["src_hi"], records["src_lo"]),
            "src_port": _build_nullable_series(records["src_port"], has_ports),
            "dest_ip": _format_addresses(records["dst_hi"], records["dst_lo"]),
            "dest_port": _build_nullable_series(records["dst_port"], has_ports),
            "proto": pl.Series(_PROTOCOL_NAMES).gather(records["proto"].astype(np.uint32)),
            "outcome": pl.Series(_OUTCOME_NAMES).gather(outcomes),
            "detail": pl.Series(_OUTCOME_DETAILS).gather(outcomes),
            "icmp_type": _build_nullable_series(records["src_port"], is_icmp),
            "duration": _build_nullable_series(durations, records["marks"] & HAS_DURATION != 0),
            "src_bytes": _build_nullable_series(records["src_bytes"], has_bytes),
            "dest_bytes": _build_nullable_series(records["dst_bytes"], has_bytes),
            "src_packets": _build_nullable_series(records["src_packets"], has_packets),
            "dest_packets": _build_nullable_series(records["dst_packets"], has_packets),
            "count": records["count"].copy(),
            "evidence": records["marks"] & NO_EVIDENCE == 0,
            "revision": records["marks"] & REVISION > 0,
        }
    )
