"""Tests common to all text formats: syslog headers, timestamps, tables, declarations and invalid input."""

import ipaddress
import random
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cisa.errors import CisaError
from cisa.inputs.feeds.syslog import Framer
from cisa.inputs.logs.fields import MAX_LINE_BYTES
from cisa.inputs.reader import InputStats
from cisa.records import ACK, BROADCAST, SYN, Outcome, Records, concatenate_rows
from tests.inputs.text_lines import (
    format_record,
    format_ufw_line,
    make_reader,
    parse_iso_time,
    parse_log,
    parse_records,
)
from tests.inputs.vendors import FORMATTERS, SCANNER, format_log, generate_attempts
from tests.support import get_flagged_sources

NOON = "2025-06-10T12:00:00"
SECONDS_PER_DAY = 86400
CSV_LOG = format_log("csv", generate_attempts(3))


def parse_header_times(*timestamps, **reader_options):
    """Parse one log line per timestamp, with that timestamp in its header, and return the record times."""
    text = "".join(format_ufw_line(header=f"{timestamp} gate kernel: ") for timestamp in timestamps)
    return parse_records(text, **reader_options)["time"].tolist()


def parse_in_chunks(data, split_offsets) -> tuple[Records, InputStats]:
    """Pass `data` to one reader in chunks, split at `split_offsets`. Return (records, input statistics)."""
    reader = make_reader()
    batches = []
    pending = b""
    for start, end in zip([0, *split_offsets], [*split_offsets, None], strict=True):
        pending += data[start:end]
        records, consumed_bytes = reader.parse_records(memoryview(pending), end is None)
        batches.append(records)
        pending = pending[consumed_bytes:]
        assert len(pending) <= MAX_LINE_BYTES + 1
    return concatenate_rows(batches), reader.stats


@pytest.mark.parametrize(
    "header",
    [
        "Jun 10 12:00:00 gate kernel: ",
        "<4>Jun 10 12:00:00 kernel: [12345.678901] ",
        "Jun 10 12:00:00 gate-drop kern.warn kernel: ",
        "Jun 10 2025 12:00:00 gate : ",
        "Jun 10 2025 08:00:00 EDT: ",
        "Tue 2025-06-10 14:00:00 CEST gate kernel: ",
        "Tue Jun 10 12:00:00 2025 kern.warn kernel: ",
        "[Tue Jun 10 12:00:00 2025] ",
        "<4>1 2025-06-10T14:00:00+02:00 gate kernel - - - ",
        "212 <4>1 2025-06-10T12:00:00Z gate kernel - - - ",
        "2025-06-10T07:00:00-0500 gate kernel: ",
        "2025-06-10T12:00:00,000000+00:00 ",
        "Tue 2025-06-10 12:00:00 UTC gate kernel: ",
        "1749556800.000000 gate kernel: ",
        "0 5 PVEFW-HOST-IN 10/Jun/2025:14:00:00 +0200 ",
        "/var/log/ufw.log:Jun 10 12:00:00 gate kernel: ",
        "\x1b[1m\x1b[32mJun 10 12:00:00\x1b[0m gate kernel: ",
    ],
)
def test_time_is_parsed_from_syslog_and_journal_headers(header):
    records, stats = parse_log(format_ufw_line(header=header, prefix="[UFW ALLOW] "))
    assert format_record(records[0]) == "6 203.0.113.9 40000 > 192.0.2.1 22 LOGGED PERMITTED"
    assert records["time"][0] == parse_iso_time(NOON)
    assert stats.warnings == []


@pytest.mark.parametrize(
    ("prefix", "outcome"),
    [
        ("[UFW LIMIT BLOCK] ", "DROPPED"),
        ("FINAL_REJECT: ", "REFUSED"),
        ("Shorewall:net2fw:DROP:", "DROPPED"),
        ("[WAN_IN-20-A]", "PERMITTED"),
        ("[UFW AUDIT] ", "UNKNOWN"),
        ("dropbox ", "UNKNOWN"),
    ],
)
def test_log_prefix_determines_the_outcome(prefix, outcome):
    assert format_record(parse_records(format_ufw_line(prefix=prefix))[0]).endswith(outcome)


def test_netfilter_tcp_flags_and_ttl_are_parsed():
    [record] = parse_records(format_ufw_line().replace("SYN", "ACK SYN"))
    assert record["flags"] == SYN | ACK
    assert record["ttl"] == 51


def test_netfilter_packet_embedded_in_an_icmp_error_is_skipped():
    icmp_error = "PROTO=ICMP TYPE=3 CODE=3 [SRC=10.9.9.9 DST=10.8.8.8 PROTO=UDP DPT=5 ]\n"
    records = parse_records(format_ufw_line() + format_ufw_line().split("PROTO")[0] + icmp_error)
    assert format_record(records[1]) == "1 203.0.113.9 3 > 192.0.2.1 3 LOGGED DROPPED"
    assert not records[1]["marks"] & BROADCAST


def test_netfilter_broadcast_mac_sets_the_broadcast_flag():
    records = parse_records(format_ufw_line() + format_ufw_line().replace("=02:00", "=ff:ff"))
    assert (records["marks"] & BROADCAST > 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("timestamps", "reader_options", "expected"),
    [
        (["Dec 31 23:59:00"], {"reference": "2026-01-01T00:01"}, ["2025-12-31T23:59"]),
        (["Dec 31 23:59:00", "Jan  1 00:01:00"], {}, ["2024-12-31T23:59", "2025-01-01T00:01"]),
        (["Jan  1 00:01:00", "Dec 31 23:59:00"], {}, ["2025-01-01T00:01", "2024-12-31T23:59"]),
        (["Mar  1 00:30:00 CET"], {}, ["2025-02-28T23:30"]),
        (["Feb 28 23:00:00 EST"], {}, ["2025-03-01T04:00"]),
        (["Jan  1 00:30:00 +0530"], {}, ["2024-12-31T19:00"]),
        (["Jun 10 12:00:00 UTC"], {"zone": ZoneInfo("Europe/Paris")}, ["2025-06-10T12:00"]),
        (["Jun 10 2025 12:00:00 GMT+02:00"], {}, ["2025-06-10T10:00"]),
        (["Jun 10 2025 12:00:00 UTC-0300"], {}, ["2025-06-10T15:00"]),
        (["Feb 29 12:00:00"], {}, ["2024-02-29T12:00"]),
        (["Dec 31 23:59:00", "Jan  1 00:01:00"], {"year": 2005}, ["2005-12-31T23:59", "2006-01-01T00:01"]),
        (
            ["Mar 30 01:30:00", "Mar 30 03:30:00"],
            {"zone": ZoneInfo("Europe/Paris")},
            ["2025-03-30T00:30", "2025-03-30T01:30"],
        ),
    ],
)
def test_year_and_time_zone_are_inferred(timestamps, reader_options, expected):
    assert parse_header_times(*timestamps, **reader_options) == list(map(parse_iso_time, expected))


@pytest.mark.parametrize("fraction", ["", *(f".{'123456789'[:digit_count]}" for digit_count in range(1, 10))])
def test_fractional_seconds_of_any_length_are_parsed(fraction):
    times = parse_header_times(f"Jun 10 12:00:00{fraction}", f"{NOON}{fraction}Z")
    assert times == [parse_iso_time(NOON + fraction)] * 2


def test_future_timestamp_keeps_the_reference_year_and_produces_a_warning():
    records, stats = parse_log(format_ufw_line(header="Jun 10 14:00:00 gate kernel: "), reference=NOON)
    assert records["time"][0] == parse_iso_time("2025-06-10T14:00")
    assert "ahead" in stats.warnings[0]


def test_lines_without_a_date_keep_their_intervals_and_produce_a_warning():
    records, stats = parse_log(
        format_ufw_line(header="[  10.000000] ")
        + format_ufw_line(header="[  12.500000] ")
        + format_ufw_line(header="")
    )
    assert (records["time"] - records["time"][0]).tolist() == [0, 2_500_000, 2_500_000]
    assert "no date" in stats.warnings[0]


@pytest.mark.parametrize(
    ("substring", "replacement", "reason"),
    [
        ("203.0.113.9", "203.0.113.256", "IP address"),
        ("203.0.113.9", "203.0.113.9.1", "IP address"),
        ("DPT=22", "DPT=65536", "port"),
        ("DPT=22", "DPT=" + "9" * 30, "port"),
        ("TCP", "XYZ", "protocol"),
        ("Jun 10", "Jun 31", "time"),
        ("URGP", "x" * MAX_LINE_BYTES, "longer than 64 KiB"),
    ],
    ids=range(7),
)
def test_invalid_line_is_rejected_with_its_line_number_and_reason(substring, replacement, reason):
    records, stats = parse_log(
        format_ufw_line()
        + "something else\n"
        + format_ufw_line().replace(substring, replacement)
        + format_ufw_line()
    )
    assert len(records) == 2
    assert stats.ignored == 1
    assert stats.rejected.total() == 1
    assert stats.first_rejected.startswith("line 3: ")
    assert reason in stats.first_rejected


def test_overlong_line_is_rejected_once_and_not_buffered():
    data = b"x" * (1 << 20) + f"{format_ufw_line(1)}{format_ufw_line(2)}".encode()
    records, stats = parse_in_chunks(data, range(50_000, len(data), 50_000))
    assert records["dst_port"].tolist() == [2]
    assert stats.received == 2


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV_LOG.replace("\n", "\r\n"),
        CSV_LOG.replace("\n", "\r").rstrip(),
        "sep=;\n" + CSV_LOG.replace(",", ";"),
        "Firewall export\n\n" + CSV_LOG.replace(",", "\t") + "\t\t\n",
        CSV_LOG.replace(",", ", ").upper(),
        '"' + CSV_LOG.replace(",", '","').replace("\n", '"\n"')[:-1],
        CSV_LOG.replace(",40000,", ',"40,000",').replace(",443,", ",443.0,"),
        CSV_LOG.replace("2025-06-15T", '"Jun 15, 2025 @ ').replace("+00:00", '"'),
        CSV_LOG.replace("Source IP", "src").replace("Destination ", "dst_").replace("Time", "@timestamp"),
    ],
    ids=range(9),
)
def test_csv_dialects_produce_identical_records(text):
    records, stats = parse_log(text)
    assert records.tolist() == parse_records(CSV_LOG).tolist()
    assert not stats.rejected


@pytest.mark.parametrize(
    ("substring", "replacement", "reason"),
    [(",40000,", ",40.000,", "port"), ("2025-06-15T", "06/07/2025 ", "ambiguous time")],
)
def test_ambiguous_values_are_rejected(substring, replacement, reason):
    _, stats = parse_log(CSV_LOG.replace(substring, replacement))
    assert reason in stats.first_rejected


@pytest.mark.parametrize(
    ("date", "order", "expected"),
    [
        ("6/15/2025", None, "2025-06-15"),
        ("15/06/2025", None, "2025-06-15"),
        ("06.07.2025", None, "2025-07-06"),
        ("06/07/2025", "day_first", "2025-07-06"),
        ("06/07/2025", "month_first", "2025-06-07"),
    ],
)
def test_day_and_month_order_is_detected_or_declared(date, order, expected):
    text = CSV_LOG.replace("2025-06-15T", date + " ") + format_log("argus", generate_attempts(1))
    records = parse_records(text, formats={"custom": {"dates": order}})
    assert records["time"][0] == parse_iso_time(f"{expected}T15:06:40")
    assert format_record(records[-1]).endswith("ACCEPTED")


def test_time_of_day_without_a_date_rolls_over_at_midnight():
    rows = "".join(f"{clock},192.0.2.1,10.0.0.1,80,drop\n" for clock in ("23:59:59", "00:00:01"))
    records, stats = parse_log("time,src,dst,port,action\n" + rows)
    assert records["time"].tolist() == [
        parse_iso_time("2025-06-14T23:59:59"),
        parse_iso_time("2025-06-15T00:00:01"),
    ]
    assert "no date" in stats.warnings[0]


def test_duration_with_a_decimal_comma_is_parsed():
    text = format_log("argus", generate_attempts(1)).replace(",", ";").replace("0.251234", "0,25")
    assert parse_records(text)["duration"].tolist() == [0, 0.25]


@pytest.mark.parametrize(
    ("column_name", "field_name"), [("Destination Port", "dst_port"), ("Action", "action")]
)
def test_table_without_ports_or_outcomes_is_rejected_with_its_column_names(column_name, field_name):
    records, stats = parse_log(CSV_LOG.replace(column_name, "Spalte"))
    assert len(records) == 0
    assert stats.rejected.total() == 6
    assert f"no column is recognised as {field_name} among 'Time', 'Source IP'" in stats.first_rejected
    assert "'Spalte'" in stats.first_rejected


@pytest.mark.parametrize("word", ["verweigert", "Bloqué", "Запрет", "拒绝"])
def test_row_whose_only_outcome_is_an_unknown_word_is_rejected_until_the_word_is_declared(word):
    text = CSV_LOG.replace("deny", word)
    _, stats = parse_log(text)
    assert stats.rejected.total() == 3
    assert "'Action'" in stats.first_rejected
    records = parse_records(text, formats={"custom": {"deny": [word]}})
    assert records.tolist() == parse_records(CSV_LOG).tolist()


def test_table_whose_action_column_is_empty_is_rejected_with_its_columns():
    records, stats = parse_log(CSV_LOG.replace("deny", "").replace("allow", ""))
    assert len(records) == 0
    assert stats.rejected.total() == 6
    assert "'Action'" in stats.first_rejected
    assert "empty action or state column" in stats.first_rejected


def test_empty_action_after_a_row_with_an_action_is_an_unknown_outcome():
    header = "time,src,dst,port,action\n"
    rows = "1750000000,10.0.0.1,10.0.0.2,22,deny\n1750000001,10.0.0.1,10.0.0.2,23,\n"
    assert parse_records(header + rows)["outcome"].tolist() == [Outcome.DROPPED, Outcome.UNKNOWN]


def test_table_with_declared_columns_needs_no_outcome():
    text = CSV_LOG.replace("Action", "Spalte")
    records, stats = parse_log(text, formats={"custom": {"columns": {"dst_port": "Destination Port"}}})
    assert len(records) == 6
    assert "no column is recognised as action" in stats.warnings[0]


def test_column_name_can_be_declared():
    text = CSV_LOG.replace("Destination Port", "Zielport")
    records = parse_records(text, formats={"custom": {"columns": {"dst_port": "Zielport"}}})
    assert records.tolist() == parse_records(CSV_LOG).tolist()


def test_consecutive_tables_of_different_formats_are_parsed():
    format_names = ["zeek", "csv", "windows", "argus", "netfilter"]
    text = "".join(format_log(format_name, generate_attempts(2)) for format_name in format_names)
    assert len(parse_records(text)) == 4 * len(format_names)


@pytest.mark.parametrize(
    ("declaration", "line"),
    [
        (
            {
                "marker": "gatekeeper:",
                "templates": ["r: {action} {proto} {src_ip}:{src_port} > {dst_ip}:{dst_port}"],
            },
            "gatekeeper: nope udp 192.0.2.1:4000 > 10.0.0.1:80",
        ),
        (
            {
                "marker": "gatekeeper:",
                "keys": {
                    "src_ip": "a",
                    "src_port": "b",
                    "dst_ip": "c",
                    "dst_port": "d",
                    "proto": "e",
                    "action": "f",
                },
            },
            'gatekeeper: f="Nope" x="a=1" e=17 d=80 c=10.0.0.1 b=4000 a=192.0.2.1',
        ),
    ],
)
def test_declared_format_is_parsed_alongside_built_in_formats(declaration, line):
    records = parse_records(
        f"Jun 10 12:00:00 {line}\n{format_ufw_line()}", formats={"custom": declaration | {"deny": ["nope"]}}
    )
    assert format_record(records[0]) == "17 192.0.2.1 4000 > 10.0.0.1 80 LOGGED DROPPED"
    assert records["time"].tolist() == [parse_iso_time(NOON)] * 2


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"marker": "abc", "templates": ["{source_ip} {dst_ip}"]}, "nearest valid one is `src_ip`"),
        ({"marker": "abc", "templates": ["{src_ip}"]}, "must include src_ip and dst_ip"),
        ({"templates": ["{src_ip} {dst_ip}"]}, "`marker` must be at least 3 characters"),
        ({"markers": "abc"}, "formats.custom.markers: unknown key"),
        ({"deny": ["no way"]}, "'no way' in `deny` must be one word"),
        ({"marker": "abc", "columns": {"src_ip": "a"}}, "cannot be combined with `marker`"),
        (
            {"marker": "abc", "templates": ["{src_ip} {dst_ip}"], "keys": {"proto": "p"}},
            "`keys` requires {pairs}",
        ),
    ],
)
def test_invalid_declaration_raises_an_error(declaration, message):
    with pytest.raises(CisaError, match=message):
        make_reader(formats={"custom": declaration})


def test_scans_are_detected_in_an_export_in_reverse_time_order():
    probes = [attempt for attempt in generate_attempts() if attempt.src == SCANNER]
    attempts = []
    for day in range(7):
        for probe in reversed(probes):
            seconds = probe.seconds - SECONDS_PER_DAY * day
            age_days = -seconds // SECONDS_PER_DAY
            attempts.append(probe._replace(seconds=seconds, src=f"203.0.113.{age_days}"))
    assert set(get_flagged_sources(format_log("csv", attempts))) >= {f"203.0.113.{day}" for day in range(6)}


@given(st.ip_addresses(), st.booleans())
def test_any_ip_address_is_parsed(address, exploded):
    records = parse_records(
        format_ufw_line().replace("203.0.113.9", address.exploded if exploded else str(address))
    )
    expected = getattr(address, "ipv4_mapped", None) or address
    assert ipaddress.ip_address(format_record(records[0]).split()[1]) == expected


def move_to_supported_leap_year(local_time):
    """Map the year of `local_time` to a leap year from 1972 to 2096, in which every date is valid."""
    return local_time.replace(year=1972 + local_time.year % 32 * 4)


@given(st.datetimes().filter(lambda local_time: local_time.year > 1970).map(move_to_supported_leap_year))
def test_any_iso_timestamp_is_parsed(local_time):
    timestamp = f"{local_time.isoformat()}-03:30"
    assert parse_header_times(timestamp) == [parse_iso_time(timestamp)]


def corrupt_bytes(rng, data):
    """Return `data` with random insertions, deletions and replacements, at most one per 50 bytes."""
    data = bytearray(data)
    for _ in range(rng.randrange(len(data) // 50)):
        offset = rng.randrange(len(data))
        copy_offset = rng.randrange(len(data))
        noise = rng.choice([b"", rng.randbytes(1), b"9" * 20, data[copy_offset : copy_offset + 30], b"\r\n"])
        delimiter = bytes([rng.choice(b'",:.=\\ -[<\t')])
        replacement = rng.choice([noise, delimiter])
        data[offset : offset + rng.randrange(4)] = replacement
    return bytes(data)


@pytest.mark.parametrize("format_name", FORMATTERS)
def test_corrupt_lines_are_all_counted_regardless_of_chunk_boundaries(format_name):
    for seed in range(10):
        rng = random.Random(seed)
        data = corrupt_bytes(rng, format_log(format_name, generate_attempts(10)).encode())
        records, stats = parse_log(data)
        assert stats.read == len(records)
        if format_name.startswith("azure"):  # A line can have several records.
            assert stats.received >= len(data.splitlines())
        else:
            assert stats.received == len(data.splitlines())

        chunked_records, chunked_stats = parse_in_chunks(data, sorted(rng.sample(range(len(data)), 5)))
        assert chunked_records.tolist() == records.tolist()
        assert chunked_stats.rejected == stats.rejected


def split_syslog_frames(chunks):
    """Pass `chunks` and then the end of the stream to a new framer, and return the messages."""
    framer = Framer("a", InputStats())
    messages = []
    for chunk in [*chunks, b""]:
        messages += framer.split_messages(chunk)
    return messages


def test_corrupt_syslog_frames_are_split_regardless_of_chunk_boundaries():
    lines = [b"<4>" + line for line in format_log("csv", generate_attempts(5)).encode().splitlines()]
    stream = b"".join(b"%d %s%s\n" % (len(line), line, line) for line in lines)
    for seed in range(200):
        rng = random.Random(seed)
        data = corrupt_bytes(rng, stream)
        chunk_size = rng.randrange(1, 50)
        chunks = [data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size)]
        assert split_syslog_frames(chunks) == split_syslog_frames([data])
