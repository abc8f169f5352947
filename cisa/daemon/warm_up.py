"""Warm-up steps. Each runs kernels on synthetic input, so that none is compiled in the middle of a flood.

Steps are independent, so that child processes can run them in parallel.
"""

import struct

import numpy as np

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.actors.verdict_history import VerdictHistory
from cisa.bus.coverage import HOSTS, SERVICES
from cisa.compiled.parallel import WarmUpStep
from cisa.config import Config
from cisa.inputs.flows.exports import ExportDecoder
from cisa.inputs.flows.pairing import FlowPairer
from cisa.inputs.formats import Formats
from cisa.inputs.packets.capture import CaptureReader
from cisa.inputs.packets.exports import DATAGRAM
from cisa.inputs.packets.fragments import ExportReassembler
from cisa.inputs.packets.frames import FRAME
from cisa.inputs.packets.links import NFLOG
from cisa.inputs.packets.logged import add_firewall_verdicts
from cisa.inputs.packets.octets import as_byte_array
from cisa.inputs.packets.ring import warm_up_ring
from cisa.inputs.reader import InputStats
from cisa.inputs.shedding import SHED_REASONS, SamplerState, shed_records
from cisa.inputs.table.flows import Events
from cisa.inputs.timelines import InputTimelines
from cisa.records import HOUR, RECORD, Records
from cisa.synthetic import intrusions, scenarios
from cisa.synthetic.pcap import iter_pcap_chunks
from cisa.synthetic.traffic import hosts, merge_by_time
lazy from cisa.offline.analysis import Analysis

_SAMPLE_LOG_LINE = (
    b"Jan  1 00:00:00 host kernel: IN=eth0 OUT= SRC=192.0.2.1 DST=192.0.2.2 PROTO=TCP SPT=1 DPT=2 SYN\n"
)
_PCAPNG_SECTION_HEADER = struct.pack("<3I2HqI", 0x0A0D0D0A, 28, 0x1A2B3C4D, 1, 0, -1, 28)
_BUDGET = Budget(2 * MIB)


def _decode_sample_capture() -> Records:
    rng = np.random.default_rng(0)
    scans, _ = scenarios.generate_scans(rng, 4, 40, 30 * 3600)
    sweep = scenarios.generate_distributed_sweep(100, hosts("192.0.2.1", np.arange(10)), 23)
    traffic = merge_by_time(
        scans,
        sweep,
        intrusions.generate_tunnels(rng),
        scenarios.generate_browsing(rng, 300, 50, 60),
        scenarios.generate_spoofed_syns(rng, 2 * _BUDGET.source_capacity, 1),
    )
    capture = bytearray().join(iter_pcap_chunks([traffic]))
    records, _ = CaptureReader().parse_records(memoryview(capture), True)
    return records


def _track_records(records: Records) -> Events:
    timelines = InputTimelines(range(1), _BUDGET.flow_capacity, 3, InputStats(), needs_end_events=True)
    ((_, events),) = timelines.track_records(records)
    timelines.restore_state(timelines.save_state(0))
    for timeline in timelines:
        timeline.tracker.table.reduce_capacity(1)
    return events


def generate_sample_events() -> Events:
    """Return the events of synthetic scans, clients and a flood."""
    return _track_records(_decode_sample_capture())


def warm_up_flow_table() -> None:
    records = np.zeros(1, RECORD)
    _track_records(records)
    FlowPairer.warm_up()
    shed_records(
        records,
        SamplerState.from_heavy_sources(np.empty((0, 2), np.int64)),
        np.zeros(len(SHED_REASONS), np.int64),
    )


def warm_up_text() -> None:
    Formats().create_text_reader(0).parse_records(memoryview(bytearray(_SAMPLE_LOG_LINE)), True)


def warm_up_captures() -> None:
    _decode_sample_capture()
    CaptureReader().parse_records(memoryview(bytearray(_PCAPNG_SECTION_HEADER)), True)
    warm_up_ring()
    data = as_byte_array(bytes(1))
    frames = np.zeros(1, FRAME)
    frames["layer"] = NFLOG
    add_firewall_verdicts(data, frames)
    fragments = np.zeros(1, DATAGRAM)
    fragments["fragment"] = 1
    ExportReassembler().reassemble_exports(data, fragments)


def warm_up_exports() -> None:
    ExportDecoder(InputStats()).warm_up()


ALL_INPUT_STEPS = (warm_up_text, warm_up_captures, warm_up_flow_table, warm_up_exports)


def select_input_steps(config: Config) -> list[WarmUpStep]:
    """Return the steps for the inputs of `config`. A replay waits for any other kernel at its first use."""
    steps: list[WarmUpStep] = []
    if any(entry.follow or entry.syslog for entry in config.inputs):
        steps.append(warm_up_text)
    if any(entry.interface or entry.replay for entry in config.inputs):
        steps.append(warm_up_captures)
    steps.append(warm_up_flow_table)
    if any(entry.netflow for entry in config.inputs):
        steps.append(warm_up_exports)
    return steps


def warm_up_analysis(config: Config) -> None:
    """Analyse synthetic traffic with every algorithm of `config`, as `cisa analyze` does."""
    analysis = Analysis(config, include_all=True, history=VerdictHistory())
    analysis.run([_decode_sample_capture()], InputStats())


def warm_up_actors() -> None:
    """Run the kernels of the actors and the default algorithms on a temporary pipeline."""
    events = generate_sample_events()
    pipeline = Pipeline(Config(), AlgorithmSet(Config(), _BUDGET))
    times = events.outcome_events["time"]
    for _ in pipeline.publish_batch(events, 0, int(times.max())):
        pipeline.run_until_idle()
    pipeline.run_until_idle()
    pipeline.publish_tick(0, int(times.min()) + 36 * HOUR, final=True)
    pipeline.run_until_idle()
    pipeline.data_manager.windows.expire_contacts(np.arange(0), np.arange(0), pipeline.window)
    pipeline.restore_sources(pipeline.save_sources(0, 1))
    for codec in (HOSTS, SERVICES):
        values = np.arange(2)
        codec.merge_sets(codec.pack_set(values[:1], values[:1]), codec.pack_set(values, values))
    pipeline.queries.count_sources()
    pipeline.queries.rank_sources(None, 1)
    pipeline.queries.find_slot((0, 0, False))
    pipeline.sources.table.find_source_slots(events.outcome_events[:1])
    for actor in pipeline.algorithm_actors:
        actor.get_summary()
        actor.save_state()
        actor.load_state(actor.saved_state)
