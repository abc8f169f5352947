"""A fuzzer that passes corrupt messages to every receiver and its kernels, under memory and CPU limits."""

import random
import resource
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.bus.messages import Connections, Finding, Update
from cisa.bus.partitions import compute_partitions
from cisa.cluster.console.status import ClusterStatusAggregator
from cisa.cluster.nats import packing
from cisa.cluster.nats.schema import (
    BatchPart,
    MessageRejectedError,
    Report,
    SourceChanges,
    decode_message,
    encode_message,
)
from cisa.cluster.queries import PageQuery, Query
from cisa.cluster.reports import read_report
from cisa.cluster.worker.shared import compute_schema_checksum, validate_changes
from cisa.cluster.worker.slot_mapper import SlotMapper
from cisa.config import Config
from cisa.daemon.warm_up import generate_sample_events
from cisa.incidents.database import create_memory_copy, decode_incident
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.monitoring.metrics import build_registry
from cisa.monitoring.status import MemberStatus, Status
from cisa.outputs.sinks.eve import build_eve_record
from tests.outputs.factories import build_alert

EXTRA_MEMORY_BYTES = 512 << 20
EXTRA_CPU_SECONDS = 20
HUGE_LENGTH_HEADERS = [tag + b"\xff\xff\xff\xff" for tag in (b"\xdd", b"\xdf", b"\xc6", b"\xdb", b"\xc9")]
EDGE_VALUES = (
    None,
    -1,
    2**63 - 1,
    2**64 - 1,
    float("nan"),
    "",
    "x",
    b"",
    b"\xff" * 8,
    [],
    [[]],
    {},
    {b"": 1},
)


def corrupt_message(data, rng):
    offset = rng.randrange(len(data))
    mutation = rng.randrange(6)
    if mutation == 0:
        return data[:offset]
    if mutation == 1:
        return data[:offset] + rng.choice([*HUGE_LENGTH_HEADERS, b"\x91" * 100_000]) + data[offset + 1 :]
    if mutation == 2:
        return msgspec.msgpack.encode(insert_edge_value(msgspec.msgpack.decode(data), rng))
    changed = bytearray(data)
    for _ in range(rng.choice((1, 2, 20))):
        changed[rng.randrange(min(len(data), rng.choice((200, len(data)))))] = rng.randrange(256)
    return bytes(changed)


def insert_edge_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return rng.choice(EDGE_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = insert_edge_value(value[key], rng)
    return value


class Receivers:
    def __init__(self):
        self.pipeline = pipeline = Pipeline(Config(), AlgorithmSet(Config(), Budget(8 * MIB)))
        self.tracker = IncidentTracker(pipeline.bus, IncidentSettings.from_config(Config()))
        self.actor = next(actor for actor in pipeline.algorithm_actors if actor.name == "clusters")
        self.catalogue = pipeline.classifiers.catalogue
        self.slot_mapper = SlotMapper(1000)
        self.aggregator = ClusterStatusAggregator()
        self.updates = []
        pipeline.bus.subscribe(Update, self.updates.append, to="clusters")
        subscribe_to_incidents(pipeline.bus, self.store_incident)
        self.records = generate_sample_events().outcome_events[-400:]
        self.records["src_lo"] &= ~0xFFFFFFC0  # so that each source has several
        pipeline.bus.publish(Connections(self.records, 0))
        pipeline.run_until_idle()

    def iter_samples(self):
        self.partition, packed = next(iter(packing.pack_records(self.records).items()))
        yield self.receive_part, BatchPart("input", "session", 1, 0xFFFF, 0, 1, True, False, *packed)
        update = self.updates[-1]
        checksum = compute_schema_checksum(self.actor, self.catalogue)
        columns = (update.slots, update.slots, update.identities, update.features, update.previous)
        yield (
            self.receive_changes,
            SourceChanges("session", 1, "clusters", checksum, *(column[:4].tobytes() for column in columns)),
        )
        finding = Finding(
            subject="2001:db8::/64",
            label="ip_scan",
            reason="Why.",
            confidence=0.9,
            first_seen=1,
            last_seen=2,
            features={"attempts": 5},
            dest_ip="192.0.2.1",
            dest_port=80,
            members=("2001:db8::1",),
        )
        yield (
            self.receive_report,
            Report("session", 1, 1, [2], [msgspec.Raw(msgspec.msgpack.encode(finding))]),
        )
        member = MemberStatus("name", "worker", "0-7,shared", True, 0, 1, 2, 3, {}, {"cause": 1})
        yield self.receive_status, Status("1", 1, 0, "full", members=[member], sources_by_level=[1, 2])
        yield (lambda data: decode_message(data, Query)), PageQuery("normal", 0, 10)

    def receive_part(self, data):
        part = decode_message(data, BatchPart)
        packing.validate_part(part, self.partition)
        records = packing.unpack_records({self.partition: part}, 7)
        assert (compute_partitions(records["src_hi"], records["src_lo"]) == self.partition).all()
        if len(records):
            self.pipeline.bus.publish(Connections(records, 0))
            self.pipeline.run_until_idle()

    def receive_changes(self, data):
        removed_slots, update = validate_changes(
            decode_message(data, SourceChanges), self.actor, self.catalogue
        )
        self.slot_mapper.register_worker("session", 1)
        self.slot_mapper.release_slots("session", removed_slots)
        global_slots = self.slot_mapper.assign_slots("session", update.slots)
        if len(global_slots) and global_slots.min() >= 0:
            self.actor.handle_message(msgspec.structs.replace(update, slots=global_slots))

    def receive_report(self, data):
        def raise_error(error):
            raise error

        for finding in read_report(data, raise_error)[1]:
            self.pipeline.bus.publish(finding)
            self.pipeline.bus.deliver_messages()

    def receive_status(self, data):
        self.aggregator.record_status("worker", decode_message(data, Status))
        local_status = Status(
            "1", 1, 0, "full", members=[MemberStatus("own", "console", "", True, 0, 0, 0, 0, {}, {})]
        )
        list(build_registry(lambda: self.aggregator.aggregate_status(local_status)).collect())

    @staticmethod
    def store_incident(incident, _change):
        decode_incident(msgspec.json.encode(incident))
        msgspec.json.encode(build_eve_record(build_alert(incident)))
        create_memory_copy([incident]).close()


def main(round_count):
    receivers = Receivers()
    rng = random.Random(1)
    outcomes = Counter()
    messages = [(receive, encode_message(message)) for receive, message in receivers.iter_samples()]
    for receive, data in messages:
        receive(data)
    address_space_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes + EXTRA_MEMORY_BYTES,) * 2)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
    resource.setrlimit(
        resource.RLIMIT_CPU, (int(cpu_seconds) + EXTRA_CPU_SECONDS * (1 + round_count // 1000),) * 2
    )
    for receive, data in messages * round_count:
        outcomes["sent"] += 1
        with suppress(MessageRejectedError):
            receive(corrupt_message(data, rng))
            outcomes["accepted"] += 1
    print(
        outcomes["sent"],
        outcomes["accepted"],
        sum(actor.failure_count for actor in receivers.pipeline.algorithm_actors),
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
