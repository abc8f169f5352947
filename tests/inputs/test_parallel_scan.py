"""Scanning a block of text on several threads gives the same records and state as one thread."""

import random
from unittest import mock

import pytest

from cisa.inputs.logs import parallel_scan
from cisa.inputs.logs.parallel_scan import StreamState
from tests.inputs.text_lines import format_ufw_line, make_reader

IRREGULAR_LINES = (
    "\n",
    "# a comment\n",
    "Jun 10 12:00:00 gate sshd[1]: Server listening\n",
    "x" * 70_000 + "\n",
    "time,src_ip,dst_ip,src_port,dst_port,proto\n",
    "1749556800,203.0.113.9,192.0.2.1,40000,22,tcp\n" * 200,
    format_ufw_line(header=""),
    format_ufw_line(header="[ 51.250000] "),
    format_ufw_line(header="Feb 29 12:00:00 rare kernel: "),
    format_ufw_line(port=99999),
    format_ufw_line().replace("\n", "\r\n"),
    format_ufw_line().replace("\n", "\r"),
)


def generate_log(seed, host_count, irregular_fraction):
    """Generate 2,000 lines without a year, whose dates span two years."""
    rng = random.Random(seed)
    months = ("Jan", "Apr", "Jul", "Oct") * 2
    lines = []
    for index in range(2000):
        header = f"{months[index // 250]} 10 12:00:00 gate{rng.randrange(host_count)} kernel: "
        lines.append(format_ufw_line(index + 1, header))
        if rng.random() < irregular_fraction:
            lines.append(rng.choice(IRREGULAR_LINES))
    return "".join(lines).encode()


def parse_blocks(data, thread_count, year=None):
    """Parse `data` in three blocks. Return everything that a caller can observe of the reader."""
    reader = make_reader(year=year)
    batches = []
    offset = 0
    with (
        mock.patch.object(parallel_scan, "get_segment_count", return_value=thread_count),
        mock.patch.object(parallel_scan, "MIN_SEGMENT_BYTES", 1024),
        mock.patch.object(parallel_scan, "WARM_UP_BYTES", 4096),
    ):
        for end in (len(data) // 3, 2 * len(data) // 3, len(data)):
            records, consumed_bytes = reader.parse_records(memoryview(data)[offset:end], end == len(data))
            offset += consumed_bytes
            batches.append((records.tobytes(), consumed_bytes, reader.get_state()))
    return batches, reader.stats, reader.stats.sender_names


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("host_count", [1, 3, 3000])
@pytest.mark.parametrize("irregular_fraction", [0, 0.005, 0.1])
def test_result_is_independent_of_thread_count(seed, host_count, irregular_fraction):
    data = generate_log(seed, host_count, irregular_fraction)
    year = 2021 if seed % 2 else None
    expected = parse_blocks(data, 1, year)
    assert parse_blocks(data, 2, year) == expected
    assert parse_blocks(data, 7, year) == expected


@pytest.mark.parametrize("host_count", [1, 3])
def test_regular_log_uses_the_result_of_every_thread(host_count):
    headers = (f"Jun 10 12:00:00 gate{index % host_count} kernel: " for index in range(2000))
    data = "".join(format_ufw_line(header=header) for header in headers).encode()
    with mock.patch.object(
        StreamState, "apply_transition", autospec=True, side_effect=StreamState.apply_transition
    ) as apply_transition:
        result = parse_blocks(data, 4)
    assert apply_transition.call_count == 3 * 3  # blocks times additional threads
    assert result == parse_blocks(data, 1)
