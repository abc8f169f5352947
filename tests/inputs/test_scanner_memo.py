"""The scanner's memo and its word-wise number parser never change a record."""

import random

import pytest

from cisa.records import Outcome, concatenate_rows
from tests.inputs import vendors
from tests.inputs.text_lines import format_ufw_line, make_reader, parse_records


def mutate_line(rng, line):
    """Replace, insert or delete a byte of `line`, or leave it unchanged."""
    offset = rng.randrange(len(line) - 1)
    byte = bytes([rng.choice(b'0179 "=:,.-\\[Aax')])
    return rng.choice(
        [
            line,
            line[:offset] + byte + line[offset + 1 :],
            line[:offset] + byte + line[offset:],
            line[:offset] + line[offset + 1 :],
        ]
    )


@pytest.mark.parametrize("name", vendors.FORMATTERS)
def test_a_block_gives_the_records_of_its_single_lines(name):
    rng = random.Random(name)
    attempts = [
        vendors.Attempt(
            index, f"10.0.{index % 3}.{index}", 40000 + index, "192.0.2.1", 7 * index + 1, index % 2
        )
        for index in range(200)
    ]
    header = vendors.HEADERS.get(name, "")
    format_attempt = vendors.FORMATTERS[name]
    lines = [mutate_line(rng, f"{format_attempt(attempt)}\n".encode()) for attempt in attempts]

    def parse_blocks(blocks):
        reader = make_reader()  # each call starts with an empty memo
        batches = [reader.parse_records(memoryview(block), True)[0] for block in (header.encode(), *blocks)]
        return concatenate_rows(batches).tolist(), reader.stats.ignored, reader.stats.rejected

    expected = parse_blocks(lines)
    assert len(expected[0]) > 50
    assert parse_blocks([b"".join(lines)]) == expected


def test_prefixes_that_share_a_memo_entry_keep_their_verdicts():
    prefixes = ["[ALLOW in] ", "[BLOCK in] ", "[BLOCK in] ", "[ALLOW in] "]
    records = parse_records("".join(format_ufw_line(prefix=prefix) for prefix in prefixes))
    assert records["outcome"].tolist() == [
        Outcome.PERMITTED,
        Outcome.DROPPED,
        Outcome.DROPPED,
        Outcome.PERMITTED,
    ]


def test_numbers_of_every_length_are_parsed():
    byte_counts = [int("4123456789"[:length]) for length in range(1, 11)]
    header = "time,src_ip,dst_ip,dst_port,proto,action,src_bytes,comment\n"
    rows = (f"1749556800,203.0.113.9,192.0.2.1,22,tcp,deny,{count},long enough\n" for count in byte_counts)
    assert parse_records(header + "".join(rows))["src_bytes"].tolist() == byte_counts
