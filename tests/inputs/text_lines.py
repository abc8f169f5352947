"""Helpers for the tests of text inputs: a reader factory, sample lines and record formatting."""

from datetime import UTC, datetime

from cisa.addresses import format_address
from cisa.inputs.logs.text import TextReader
from cisa.inputs.reader import InputStats, TimestampDefaults
from cisa.records import SECOND, Outcome, Records, RecordType


def parse_iso_time(iso_time):
    """Convert `iso_time`, which defaults to UTC, to microseconds since the epoch."""
    parsed_time = datetime.fromisoformat(iso_time)
    return round(parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp() * SECOND)


def make_reader(reference="2025-06-15", zone=UTC, year=None, formats=None) -> TextReader:
    return TextReader(TimestampDefaults(parse_iso_time(reference), zone, year), formats or {})


def parse_log(text, **reader_options) -> tuple[Records, InputStats]:
    """Parse all of `text`, a string or bytes, with a new reader. Return (records, input statistics)."""
    reader = make_reader(**reader_options)
    data = text.encode() if isinstance(text, str) else text
    records, consumed_bytes = reader.parse_records(memoryview(data), True)
    assert consumed_bytes == len(data)
    return records, reader.stats


def parse_records(text, **reader_options):
    records, _ = parse_log(text, **reader_options)
    return records


def format_record(record):
    """Format `record` as `PROTO SRC_IP SRC_PORT > DST_IP DST_PORT RECORD_TYPE OUTCOME`."""
    src_ip = format_address(record["src_hi"], record["src_lo"])
    dst_ip = format_address(record["dst_hi"], record["dst_lo"])
    endpoints = f"{src_ip} {record['src_port']} > {dst_ip} {record['dst_port']}"
    return (
        f"{record['proto']} {endpoints} {RecordType(record['form']).name} {Outcome(record['outcome']).name}"
    )


def format_records(records):
    return [format_record(record) for record in records]


def format_ufw_line(port=22, header="Jun 10 12:00:00 gate kernel: [ 51.250000] ", prefix="[UFW BLOCK] "):
    """Format the ufw log line, including its newline, of a TCP SYN to `port`."""
    return (
        f"{header}{prefix}IN=eth0 OUT= MAC=02:00:00:00:00:02:02:00:00:00:00:01:08:00 SRC=203.0.113.9 "
        f"DST=192.0.2.1 LEN=44 TOS=0x00 PREC=0x00 TTL=51 ID=7 PROTO=TCP SPT=40000 DPT={port} "
        "WINDOW=1024 RES=0x00 SYN URGP=0 \n"
    )
