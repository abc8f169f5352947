"""Formatting of counts, sizes, durations and endpoints for the reason text of verdicts and findings."""

from cisa.addresses import format_address, format_target
from cisa.records import Row


def format_count(count: float, noun: str) -> str:
    """Format `count` followed by `noun` in the singular or plural, such as "1,024 hosts"."""
    suffix = "" if round(count) == 1 else "s"
    return f"{count:,.0f} {noun}{suffix}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of at least 2, such as "90 minutes"."""
    for unit_seconds, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= 2 * unit_seconds:
            return format_count(seconds / unit_seconds, unit)
    return format_count(seconds, "second") if seconds >= 1 else "under a second"


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in decimal units, such as "44 MB" or "1.8 GB"."""
    for unit_bytes, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:,.{int(byte_count < 10 * unit_bytes)}f} {unit}"
    return format_count(byte_count, "byte")


def format_source(connection: Row) -> str:
    """Format the initiator's address of one record."""
    return format_address(int(connection["src_hi"]), int(connection["src_lo"]))


def format_destination(connection: Row) -> str:
    """Format the responder of one record, such as "10.0.0.5:22/tcp"."""
    return format_target(*(int(connection[name]) for name in ("dst_hi", "dst_lo", "proto", "dst_port")))
