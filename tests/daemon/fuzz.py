"""A fuzzer that restores corrupt checkpoints and then processes traffic, under limits on memory and time.

python -m tests.daemon.fuzz ROUNDS [SEED]

With NUMBA_BOUNDSCHECK=1 and an empty XDG_CACHE_HOME, every kernel checks its indexes too.
"""

import logging
import random
import resource
import sys
import zipfile
from collections import Counter
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.bus.wire import decode_state, encode_state
from cisa.config import Config, Input
from cisa.daemon.feeds import open_feeds
from cisa.daemon.scheduling.feed_reader import FeedReader
from cisa.daemon.scheduling.live_input import LiveInput
from cisa.daemon.state import checkpoint_file, checkpoints
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.inputs.timelines import get_timeline_ids
from cisa.outputs.sinks.eve import build_eve_record
from cisa.records import RecordType
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import hosts
from tests.outputs.factories import build_alert
from tests.support import append_text, build_records, format_port_scan_log

EXTRA_MEMORY_BYTES = 512 << 20
EXTRA_CPU_SECONDS = 30
BUDGET = Budget(8 * MIB)
INVALID_VALUES = (
    None,
    -1,
    2**62,
    2**63 - 1,
    2**64 - 1,
    float("nan"),
    "x",
    b"\xff",
    [],
    [[]],
    {},
    {"x": 1},
    True,
)
OVERSIZED_HEADERS = [tag + b"\xff\xff\xff\xff" for tag in (b"\xdd", b"\xdf", b"\xc6", b"\xdb", b"\xc9")]


def corrupt_array(array, rng):
    mutation = rng.randrange(12)
    if mutation < 5 or not array.size:
        flat = array.reshape(-1)
        variants = (flat[1:], flat[:0], np.tile(flat, 2), flat.reshape(1, -1), np.zeros(len(flat)))
        return variants[mutation % 5]
    cells = array[rng.choice(array.dtype.names)] if array.dtype.names else array
    value = rng.choice((b"\0" * 8, b"\xff" * 8, b"\x7f" * 8, b"\x80" * 8, rng.randbytes(8)))
    index = rng.choice((rng.randrange(len(cells)), slice(None)))
    cells[index] = np.frombuffer(value[: cells.itemsize], cells.dtype)[0]
    return array


def corrupt_value(value, rng):
    if isinstance(value, np.ndarray) and rng.random() < 0.9:
        return corrupt_array(value, rng)
    if not isinstance(value, dict | list) or not value or rng.random() < 0.03:
        return rng.choice(INVALID_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.05:
        del value[key]
    else:
        value[key] = corrupt_value(value[key], rng)
    return value


def corrupt_bytes(data, rng):
    # The headers are at both ends.
    offset = rng.choice((rng.randrange(len(data)), rng.randrange(-300, 300) % len(data)))
    middle = rng.choice((b"", rng.randbytes(1), rng.choice(OVERSIZED_HEADERS), b"\x91" * 100_000))
    return data[:offset] + (middle + data[offset + 1 :] if middle else b"")


def corrupt_checkpoint(data, rng):
    mutation = rng.randrange(12)
    if mutation == 0:
        return corrupt_bytes(data, rng)
    with zipfile.ZipFile(BytesIO(data)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice([name for name in parts if name != "version" or mutation == 1])
    if mutation == 1:
        del parts[name]
    elif mutation == 2:
        parts[name] = corrupt_bytes(parts[name], rng)
    else:
        parts[name] = encode_state(corrupt_value(decode_state(parts[name]), rng))
    file = BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return file.getvalue()


class RestoreHarness:
    """A daemon's start and a few cycles, in one thread."""

    def __init__(self, directory):
        generator = np.random.default_rng(0)
        traffic = (
            scenarios.generate_scans(generator, 6, 40, 60)[0],
            scenarios.generate_distributed_sweep(10, hosts("192.0.2.1", np.arange(10)), 23),
            scenarios.generate_browsing(generator, 200, 30, 60),
        )
        self.records = build_records(*traffic)
        self.records["form"][::7] = RecordType.UNIDIRECTIONAL_FLOW
        self.path = directory / "checkpoint"
        log = directory / "ufw.log"
        log.write_text(format_port_scan_log("203.0.113.7", range(1, 4200)))
        capture = write_pcap(directory / "replay.pcap", traffic[1])
        self.config = Config(inputs=(Input(follow=str(log)), Input(replay=str(capture))))
        pipeline, inputs = self.run()
        with checkpoint_file.write_checkpoint(self.path) as add_part:
            add_part(
                "inputs",
                [
                    live_input.save_state() | {"position": live_input.feed.get_position()}
                    for live_input in inputs
                ],
            )
            add_part("sources/0", pipeline.save_sources(0, BUDGET.source_capacity))
            add_part("algorithms", {actor.name: actor.save_state() for actor in pipeline.algorithm_actors})
        self.close(inputs)
        append_text(log, format_port_scan_log("203.0.113.7", range(5000, 5020), start=50))

    def run(self):
        self.is_restored = checkpoint_file.is_usable(self.path)
        pipeline = Pipeline(self.config, AlgorithmSet(self.config, BUDGET))
        IncidentTracker(pipeline.bus, IncidentSettings.from_config(self.config))
        subscribe_to_incidents(
            pipeline.bus, lambda incident, _: msgspec.json.encode(build_eve_record(build_alert(incident)))
        )
        feeds = open_feeds(
            self.config, checkpoints.load_input_positions(self.path) if self.is_restored else {}
        )
        inputs = [
            LiveInput(get_timeline_ids(index, len(feeds)), FeedReader(feed, None), pipeline, 1024, 3)
            for index, feed in enumerate(feeds)
        ]
        if self.is_restored:
            checkpoints.restore_checkpoint(self.path, pipeline, inputs)
        for live_input in inputs:
            for records in (live_input.feed.poll_batch(0), self.records):
                if records is not None:
                    for timeline, events in live_input.timelines.track_records(records.copy()):
                        clock = live_input.get_clock(timeline)
                        for _ in pipeline.publish_batch(events, timeline.input_id, clock):
                            pipeline.run_until_idle()
                    pipeline.run_until_idle()
        pipeline.publish_tick(0, inputs[0].get_clock(next(iter(inputs[0].timelines))))
        pipeline.run_until_idle()
        for actor in pipeline.algorithm_actors:
            msgspec.json.encode(actor.get_summary())
            encode_state(actor.algorithm.save())
        return pipeline, inputs

    def close(self, inputs):
        for live_input in inputs:
            live_input.feed.close()

    def restore_checkpoint(self, data):
        self.path.write_bytes(data)
        pipeline, inputs = self.run()
        self.close(inputs)
        if not self.is_restored:
            (quarantined_path,) = self.path.parent.glob("checkpoint.damaged-*")
            quarantined_path.unlink()
            return "quarantined"
        # One failure restarts an algorithm empty. More would mean that it keeps loading the corrupt state.
        failures = max(
            (actor.failure_count, actor.name, actor.last_failure) for actor in pipeline.algorithm_actors
        )
        assert failures[0] <= 1 and "index is out of bounds" not in failures[2], failures
        return "algorithm restarted" if failures[0] else "restored"


def main(rounds, seed=1):
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as directory:
        harness = RestoreHarness(Path(directory))
        rng = random.Random(seed)
        intact_data = harness.path.read_bytes()
        assert harness.restore_checkpoint(intact_data) == "restored"
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + EXTRA_MEMORY_BYTES,) * 2)
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
        resource.setrlimit(
            resource.RLIMIT_CPU, (int(cpu_seconds) + EXTRA_CPU_SECONDS * (1 + rounds // 200),) * 2
        )
        outcomes = Counter(
            harness.restore_checkpoint(corrupt_checkpoint(intact_data, rng)) for _ in range(rounds)
        )
    print(msgspec.json.encode(outcomes).decode())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
