"""Test helpers for plugin authors: replay traffic through an algorithm, and check it against the contract."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

import numpy as np

from cisa.algorithms.contract import Algorithm, Opinion
from cisa.algorithms.registry import DEFAULT_ALGORITHMS
from cisa.bus import wire
from cisa.bus.messages import PRIMARY_NAME, Finding
from cisa.config import Config
from cisa.errors import CisaError
from cisa.incidents.verdicts import RenderedOpinion, Verdict
from cisa.inputs.formats import Formats
from cisa.inputs.merge import FileSet
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.records import DAY, Records
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import iter_pcap_chunks
from cisa.synthetic.traffic import merge_by_time

__all__ = ["Replay", "check", "replay"]

_ALGORITHM_NAME = "tested"
_MEMORY_MB = 384
_BATCH_COUNT = 8
_OVERLOAD_PRESSURE = 5

type Traffic = Records | str | PathLike[str]


@dataclass(frozen=True)
class Replay:
    """The output of an algorithm on some traffic."""

    opinions: dict[str, RenderedOpinion]  # by source, as in `cisa analyze --json --all`
    incidents: list[Finding]  # of the incidents that this algorithm opened
    monitor: dict[str, Any]
    algorithm: Algorithm


def replay(algorithm: type[Algorithm] | str, /, *traffic: Traffic, **options: Any) -> Replay:
    """Run `algorithm`, a class or an import path, in the real pipeline.

    `traffic` is either file paths or generated packets. An exception that the daemon would contain
    propagates to the caller.
    """
    return _run_analysis(_create_analysis(algorithm, options), _iter_batches(traffic))


def check(algorithm: type[Algorithm] | str, /, **options: Any) -> None:
    """Raise `CisaError` if `algorithm` violates the contract over days of traffic, a flood and a restart."""
    later_traffic = _generate_mixed_traffic()
    later_traffic["time"] += 3 * DAY  # by then the sources of the first day have expired
    batches = list(_iter_batches([scenarios.generate_demo_traffic(), later_traffic]))

    analysis = _create_analysis(algorithm, options)
    result = _run_analysis(analysis, batches)
    repeated_result = _run_analysis(_create_analysis(algorithm, options), batches)
    if result.opinions != repeated_result.opinions or result.incidents != repeated_result.incidents:
        raise CisaError(
            "two runs on the same traffic differ: seed random number generators, and do not read the clock"
        )
    _check_monitor(result.monitor)

    analysis.pipeline.algorithm_actors[-1].save_state()
    state = result.algorithm.save()
    encoded_state = wire.encode_state(state)
    later_traffic["time"] += DAY // 2
    _run_analysis(analysis, _iter_batches([later_traffic]))
    if wire.encode_state(state) != encoded_state:
        raise CisaError("the value that `save` returned was mutated afterwards: return a copy")

    restarted_analysis = _create_analysis(algorithm, options)
    actor = restarted_analysis.pipeline.algorithm_actors[-1]
    actor.load_state(wire.decode_state(encoded_state))
    actor.context.pressure = _OVERLOAD_PRESSURE
    _run_analysis(restarted_analysis, _iter_batches([later_traffic]))


def _generate_mixed_traffic() -> Records:
    rng = np.random.default_rng(0)
    scans, _ = scenarios.generate_scans(rng, 6, 40, 600)
    flood = scenarios.generate_spoofed_syns(rng, 6000, 5)
    browsing = scenarios.generate_browsing(rng, 200, 20, 600)
    return merge_by_time(scans, flood, browsing)


def _create_analysis(algorithm: type[Algorithm] | str, options: dict[str, Any]) -> Analysis:
    """Create an analysis with two algorithms: the primary classifier, then `algorithm`."""
    tables: dict[str, dict[str, Any]] = {
        name: {"enabled": False} for name in DEFAULT_ALGORITHMS if name != PRIMARY_NAME
    }
    tables[_ALGORITHM_NAME] = {"import": algorithm, **options}
    config = Config(memory_mb=_MEMORY_MB, algorithms=tables)
    return Analysis(config, include_all=True, contain_faults=False)


def _iter_batches(traffic: Iterable[Traffic]) -> Iterator[Records]:
    packet_arrays = [part for part in traffic if isinstance(part, np.ndarray)]
    paths = [fspath(part) for part in traffic if not isinstance(part, np.ndarray)]
    if paths and not packet_arrays:
        yield from _iter_file_batches(paths)
    elif packet_arrays and not paths:
        yield from _iter_packet_batches(packet_arrays)
    else:
        raise ValueError(
            "traffic must be either files or generated packets, "
            f"got {len(paths)} files and {len(packet_arrays)} packet arrays"
        )


def _iter_file_batches(paths: list[str]) -> Iterator[Records]:
    file_set = FileSet(paths, Formats())
    yield from file_set.iter_batches()
    for file in file_set.files:
        if file.error:
            raise CisaError(file.error)


def _iter_packet_batches(packet_arrays: list[Records]) -> Iterator[Records]:
    """Encode the packets as a capture, and decode it with the real reader."""
    capture = bytearray().join(iter_pcap_chunks([merge_by_time(*packet_arrays)]))
    reader = Formats().create_reader(bytes(capture[:64]), 0)
    records, _ = reader.parse_records(memoryview(capture), True)
    yield from np.array_split(records, min(_BATCH_COUNT, len(records)))


def _run_analysis(analysis: Analysis, batches: Iterable[Records]) -> Replay:
    pipeline = analysis.pipeline
    analysis.run((batch.copy() for batch in batches), InputStats())
    if feature_failures := pipeline.data_manager.feature_failures:
        raise CisaError(f"the feature {next(iter(feature_failures))} failed; the log has the cause")
    algorithm = pipeline.algorithm_actors[-1].algorithm
    opinions = {}
    for verdict in analysis.report.iter_verdicts(include_all=True):
        for opinion in verdict["opinions"]:
            if opinion["algorithm"] == _ALGORITHM_NAME:
                opinions[verdict["source"]] = opinion
                _check_reason(algorithm, verdict, opinion)
    all_findings = (incident.finding for incident in analysis.report.incidents.values())
    findings = [finding for finding in all_findings if finding.algorithm == _ALGORITHM_NAME]
    return Replay(opinions, findings, analysis.summaries[_ALGORITHM_NAME], algorithm)


def _check_reason(algorithm: Algorithm, verdict: Verdict, opinion: RenderedOpinion) -> None:
    """Call `explain` again if the report used the fallback reason, which hides an exception in it."""
    label = opinion["class"]
    is_fallback = opinion["reason"] == f"The {_ALGORITHM_NAME} algorithm calls it {label}."
    if is_fallback and label in algorithm.classes:
        modifiers = tuple(opinion["modifiers"])
        decoded_opinion = Opinion(label, opinion["confidence"], opinion["level"], modifiers, 0)
        algorithm.explain(verdict["features"], decoded_opinion)


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def _is_flat_row(value: Any) -> bool:
    return _is_scalar(value) or (isinstance(value, dict) and all(map(_is_scalar, value.values())))


def _check_monitor(monitor: dict[str, Any]) -> None:
    for name, value in monitor.items():
        is_table = isinstance(value, list) and all(map(_is_flat_row, value))
        if not (_is_scalar(value) or is_table):
            raise CisaError(
                f"monitor: `{name}` is not a number, a string or a list of flat dictionaries, "
                f"got {value!r:.80}"
            )
