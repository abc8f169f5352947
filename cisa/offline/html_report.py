"""Collects, during an offline analysis, the data that its HTML report shows besides the verdicts."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cisa.actors.queries import SourceKey
from cisa.addresses import split_address
from cisa.bus.messages import Connections, EvidenceRequest
from cisa.config import Incidents
from cisa.incidents.database import Database
from cisa.incidents.incident import Incident
from cisa.incidents.source_details import SourceDetails, Targets, build_verdict_changes, summarize_targets
from cisa.incidents.verdicts import Verdict, render_verdicts
from cisa.inputs.reader import InputStats
from cisa.monitoring.status import AlgorithmStatus
from cisa.offline.analysis import Analysis, InputFinished
from cisa.records import HOUR, SECOND, drop_address_resolution
from cisa.web import charts
from cisa.web.report import MAX_SOURCES, ReportData, load_report_incidents, render_report

MAX_TARGET_SUMMARIES = 5000  # flagged sources whose targets are retained after they leave the window
MAX_RETAINED_VERDICTS = 5000  # the page of any other source shows the verdict of its incident
INCIDENTS_PER_FLUSH = 2000
MAX_HISTOGRAM_BINS = 240
MAX_WARNINGS = 10
MAX_EXAMPLE_PAGES = 24  # of each cluster, and of the outliers
RATE_UNIT_NAMES = {SECOND: "a second", 60 * SECOND: "a minute", HOUR: "an hour"}


def _parse_source_key(subject: str) -> SourceKey:
    address, _, prefix_length = subject.partition("/")
    hi, lo = split_address(address)
    return hi, lo, bool(prefix_length)


def _compute_breadth(targets: Targets) -> int:
    return targets.host_count + targets.service_count


def _store_incidents(database: Database, incidents: Iterable[Incident]) -> None:
    for batch in batched(incidents, INCIDENTS_PER_FLUSH, strict=False):
        for incident in batch:
            database.record_change(incident, "opened")
        database.flush()


class _TrafficHistogram:
    """Connection counts over time, in bins whose width doubles as the time span grows."""

    def __init__(self) -> None:
        self._bin_width = SECOND
        self._counts: Counter[int] = Counter()  # by the start time of the bin

    @property
    def rate_unit(self) -> int:
        """The longest unit of time that fits in a bin."""
        return max(unit for unit in RATE_UNIT_NAMES if unit <= self._bin_width)

    def add_connections(self, message: Connections) -> None:
        times = drop_address_resolution(message.records)["time"]  # sorted
        if not len(times):
            return
        all_times = [*self._counts, int(times[0]), int(times[-1])]
        time_span = max(all_times) - min(all_times)
        while time_span > MAX_HISTOGRAM_BINS * self._bin_width:
            self._double_bin_width()
        first_start = times[0] - times[0] % self._bin_width
        starts = np.arange(first_start, times[-1] + 1, self._bin_width)
        counts = np.diff(np.searchsorted(times, starts), append=len(times))
        self._counts.update(dict(zip(starts.tolist(), counts.tolist(), strict=True)))

    def build_chart(self) -> charts.LineChart | None:
        starts = range(min(self._counts, default=0), max(self._counts, default=0) + 1, self._bin_width)
        if len(starts) > MAX_HISTOGRAM_BINS // 4:
            starts = starts[1:-1]  # the input covers the first and last bins only partly
        rates = [self._counts[start] * self.rate_unit / self._bin_width for start in starts]
        return charts.build_line_chart(starts, {"received": rates})

    def _double_bin_width(self) -> None:
        self._bin_width *= 2
        merged_counts: Counter[int] = Counter()
        for start, count in self._counts.items():
            merged_counts[start - start % self._bin_width] += count
        self._counts = merged_counts


class HtmlReport:
    """A subscriber to the bus of an `Analysis`. Create it before `Analysis.run`, and render it afterwards."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._classifiers = analysis.pipeline.classifiers
        self._queries = analysis.pipeline.queries
        self._data = ReportData()
        self._histogram = _TrafficHistogram()
        self._targets_by_key: dict[SourceKey, Targets] = {}
        self._verdict_by_source: dict[str, Verdict] = {}
        bus = analysis.pipeline.bus
        bus.subscribe(Connections, self._histogram.add_connections)
        bus.subscribe(EvidenceRequest, self._handle_evidence_request)
        bus.subscribe(InputFinished, self._handle_input_finished)

    def add_verdicts(self, verdicts: Iterable[Verdict]) -> None:
        """Count the source verdicts, and retain the first `MAX_SOURCES` and those with an incident."""
        for verdict in verdicts:
            if verdict.get("kind", "source") != "source":
                continue
            self._data.source_count += 1
            if len(self._data.sources) < MAX_SOURCES:
                self._data.sources.append(verdict)
            is_needed = len(self._data.sources) < MAX_SOURCES or "incident" in verdict
            if is_needed and len(self._verdict_by_source) < MAX_RETAINED_VERDICTS:
                self._verdict_by_source[verdict["source"]] = verdict

    def render_html(self, stats_by_file: Mapping[str, InputStats]) -> str:
        self._add_input_stats(stats_by_file)
        incidents = self._analysis.report.incidents
        # The templates are shared with the console, which reads incidents from a database.
        limits = Incidents(max_stored=sys.maxsize // 4)
        with TemporaryDirectory() as directory, closing(Database(Path(directory, "db"), limits)) as database:
            _store_incidents(database, incidents.iter_all())
            self._add_source_pages(database)
            return render_report(self._data, database)

    def _add_input_stats(self, stats_by_file: Mapping[str, InputStats]) -> None:
        self._data.input_names = list(stats_by_file)
        self._data.read_count = sum(stats.read for stats in stats_by_file.values())
        self._data.rejected_count = sum(stats.rejected.total() for stats in stats_by_file.values())
        warnings: list[str] = []
        for file_name, stats in stats_by_file.items():
            warnings.extend(f"{file_name}: {warning}" for warning in stats.warnings)
        self._data.warnings = warnings[:MAX_WARNINGS]

    def _add_source_pages(self, database: Database) -> None:
        """Add a page for the sources of the most severe incidents, and for each listed source."""
        incidents = load_report_incidents(database)[0]
        source_incidents = [incident for incident in incidents if incident["kind"] == "source"]
        for verdict in source_incidents[:MAX_SOURCES] + self._data.sources:
            self._add_source_page(self._verdict_by_source.get(verdict["source"], verdict))

    def _add_source_page(self, verdict: Verdict) -> None:
        key = _parse_source_key(verdict["source"])
        targets = self._targets_by_key.get(key, Targets())
        changes = build_verdict_changes(self._classifiers, self._queries.get_verdict_changes(key))
        self._data.source_details[verdict["source"]] = SourceDetails(verdict, targets, changes)

    def _handle_evidence_request(self, message: EvidenceRequest) -> None:
        keys = message.verdicts.identities[["hi", "lo", "is_prefix"]].tolist()
        for key, slot in zip(keys, message.slots.tolist(), strict=True):
            if key in self._targets_by_key or len(self._targets_by_key) < MAX_TARGET_SUMMARIES:
                self._retain_targets(key, slot)

    def _retain_targets(self, key: SourceKey, slot: int) -> None:
        """Retain the source's broadest target summary, because the report shows its most severe verdict."""
        targets = summarize_targets(self._queries.get_contacts(slot))
        previous_targets = self._targets_by_key.get(key, targets)
        self._targets_by_key[key] = max(targets, previous_targets, key=_compute_breadth)

    def _handle_input_finished(self, _message: InputFinished) -> None:
        """Read the final statistics while the sources of the last window are still in the table."""
        source_counts = self._queries.count_sources()
        self._data.sources_by_level = source_counts.by_level
        self._data.sources_by_class = source_counts.by_class
        self._data.evicted_count = self._queries.count_evictions()["sources"]
        self._data.traffic_chart = self._histogram.build_chart()
        self._data.traffic_unit = f"connections {RATE_UNIT_NAMES[self._histogram.rate_unit]}"
        self._data.monitors = self._analysis.summaries
        self._data.algorithms = [
            AlgorithmStatus(
                actor.name,
                not actor.is_disabled,
                actor.failure_count,
                actor.stall_count,
                0,
                actor.last_failure,
            )
            for actor in self._analysis.pipeline.algorithm_actors
        ]
        top_slots, _ = self._queries.rank_sources(None, 2 * MAX_SOURCES)
        for slot in top_slots.tolist():
            self._retain_targets(self._queries.get_key(slot), slot)
        self._add_example_pages()

    def _add_example_pages(self) -> None:
        """Add a page for the sources that the clusters page names."""
        points = self._analysis.summaries.get("clusters", {}).get("points", [])
        page_counts: Counter[int] = Counter()
        for point in points:
            page_counts[point["cluster"]] += 1
            if page_counts[point["cluster"]] > MAX_EXAMPLE_PAGES:
                continue
            key = _parse_source_key(point["source"])
            slot = self._queries.find_slot(key)
            if slot is None:
                continue
            self._retain_targets(key, slot)
            verdicts = self._queries.get_verdicts(np.array([slot]))
            verdict = next(render_verdicts(self._classifiers, verdicts))
            self._add_source_page(self._analysis.tracker.settings.geoip.annotate_verdict(verdict))
