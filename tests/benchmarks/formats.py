"""Single-core parsing speed of each text format: python -m tests.benchmarks.formats [--megabytes 64]"""

import argparse
import time

import numpy as np

from cisa.inputs.files import BLOCK_BYTES
from cisa.inputs.formats import Formats
from tests.inputs import vendors

REPEATS = 5


def generate_attempts(count):
    rng = np.random.default_rng(1)
    for index, (a, b, c, d) in enumerate(rng.integers(1, 255, (count, 4)).tolist()):
        port = 443 if d % 3 else a * b
        yield vendors.Attempt(
            index / 10, f"10.{a}.{b}.{c}", 32768 + c * 99, f"198.18.{d}.{a}", port, port == 443
        )


def measure_parse_seconds(header, block, block_count):
    reader = Formats(timezone="Europe/Paris").create_text_reader(time.time())
    reader.parse_records(memoryview(header), False)
    start_time = time.thread_time()
    for _ in range(block_count):
        reader.parse_records(memoryview(block), False)
    assert reader.stats.read == block_count * block.count(b"\n")
    return time.thread_time() - start_time


def compare_formats(megabytes):
    samples = {}
    block_count = max(1, (megabytes << 20) // BLOCK_BYTES)
    for name, format_attempt in vendors.FORMATTERS.items():
        rows = "".join(format_attempt(attempt) + "\n" for attempt in generate_attempts(10_000)).encode()
        samples[name] = vendors.HEADERS.get(name, "").encode(), rows * (BLOCK_BYTES // len(rows))
    # The formats are interleaved, so that a load spike does not bias one of them.
    rounds = [
        [measure_parse_seconds(*sample, block_count) for sample in samples.values()] for _ in range(REPEATS)
    ]
    seconds_per_block = dict(zip(samples, np.min(rounds, axis=0) / block_count, strict=True))
    bytes_per_second = {name: len(block) / seconds_per_block[name] for name, (_, block) in samples.items()}
    print("| Format | MB/s | Million lines/s | Bytes/s against netfilter |\n|---|---|---|---|")
    for name, (_, block) in samples.items():
        million_lines_per_second = block.count(b"\n") / seconds_per_block[name] / 1e6
        megabytes_per_second = bytes_per_second[name] / 1e6
        relative_speed = bytes_per_second[name] / bytes_per_second["netfilter"]
        print(
            f"| {name} | {megabytes_per_second:.0f} | {million_lines_per_second:.1f} | {relative_speed:.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=64)
    compare_formats(parser.parse_args().megabytes)
