"""A fuzzer that runs corrupted captures and flow exports from bytes to verdicts, with resource limits.

    CISA_CORPUS=DATA python -m tests.inputs.fuzz SECONDS [FIRST_SEED]

Each case depends only on its seed. The first exception ends the run, and so does a round that times out.
"""

import faulthandler
import os
import random
import resource
import sys
import time
from itertools import count
from pathlib import Path

from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.records import concatenate_rows
from tests.inputs.netflow_exports import decode_exports
from tests.inputs.test_capture import SAMPLES, parse_capture

MAX_MEMORY_BYTES = 2 << 30
ROUND_TIMEOUT_SECONDS = 300  # includes the time to compile kernels
CASES_PER_ROUND = 500
SAMPLE_BYTES = 1 << 14
BOUNDARY_VALUES = [
    value.to_bytes(size) for size in (1, 2, 4) for value in (0, 1, 4, 256**size // 2, 256**size - 1)
]


def corrupt_bytes(data, rng):
    """Overwrite random ranges of `data`, occasionally shifting the remainder or truncating it."""
    data = bytearray(data[:SAMPLE_BYTES])
    for _ in range(rng.choice([1, 2, 8, 40])):
        offset = rng.randrange(len(data))
        copy_offset = rng.randrange(len(data))
        size = rng.randint(1, 16)
        copied_bytes = data[copy_offset : copy_offset + size]
        patch = rng.choice([rng.choice(BOUNDARY_VALUES), rng.randbytes(1), copied_bytes])
        replaced_length = len(patch) if rng.random() < 0.97 else size
        data[offset : offset + replaced_length] = patch
    end = rng.choice([None, None, None, rng.randint(1, len(data))])
    return bytes(data[:end])


def generate_records(seed, captures, exports):
    """Parse a corrupted capture for an odd `seed`, or corrupted flow exports for an even one."""
    rng = random.Random(seed)
    if seed % 2:
        capture = corrupt_bytes(rng.choice(captures), rng)
        return parse_capture(capture, rng.choice([None, 1000]))[0]
    # The template and data files of one vendor have adjacent names.
    start = rng.randrange(len(exports))
    payloads = exports[start : start + 4]
    corrupt_payloads = [corrupt_bytes(payload, rng) for payload in payloads * 2]
    return decode_exports(payloads + corrupt_payloads)[0]


def analyze_records(records):
    analysis = Analysis(Config(memory_mb=384), include_all=True)
    analysis.run([records], InputStats())
    assert not any(actor.failure_count for actor in analysis.pipeline.algorithm_actors)
    list(analysis.report.iter_verdicts(include_all=True))


def main():
    corpus_directory = Path(os.environ["CISA_CORPUS"])
    duration_seconds = int(sys.argv[1])
    first_seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    capture_paths = sorted(corpus_directory.glob("capture-formats/**/*.pcap*"))
    captures = SAMPLES + [path.read_bytes() for path in capture_paths if path.suffix != ".csv"]
    exports = [path.read_bytes() for path in sorted(corpus_directory.glob("netflow/*.dat"))]
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    record_count = 0
    for round_seed in count(first_seed, CASES_PER_ROUND):
        print(f"\rseed {round_seed:,}, {record_count:,} records", end="", flush=True)
        if time.process_time() > duration_seconds:
            break
        faulthandler.dump_traceback_later(ROUND_TIMEOUT_SECONDS, exit=True)
        seeds = range(round_seed, round_seed + CASES_PER_ROUND)
        records = concatenate_rows([generate_records(seed, captures, exports) for seed in seeds])
        record_count += len(records)
        analyze_records(records)
    print()


if __name__ == "__main__":
    main()
