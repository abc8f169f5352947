"""The `campaigns` algorithm, which schedules searches of the probe log. docs/groups.md describes it."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from cisa.algorithms.campaigns.answers import AnswerCache
from cisa.algorithms.campaigns.neighbours import find_neighbour_groups
from cisa.algorithms.campaigns.pairs import PairTable
from cisa.algorithms.campaigns.probe_log import ProbeLog
from cisa.algorithms.campaigns.ranges import find_range_groups
from cisa.algorithms.campaigns.tracker import Campaign, CampaignTracker
from cisa.algorithms.contract import Algorithm, Context, Finding, Section
from cisa.records import SECOND, Records

SEARCHED_PROBES_PER_SECOND = 5000  # per second of data time, so a longer log is searched less often
OVERLOAD_INTERVAL_FACTOR = 4
RECENT_REVIEW_COUNT = 256  # every timeline calls `review` with its own clock, so this must cover them all
RANGE_TARGET_FACTOR = 2  # scattered sources must cover this multiple of `min_targets`


class CampaignOptions(Section, frozen=True):
    min_sources: Annotated[int, Meta(ge=3, le=64)] = 5
    min_targets: Annotated[int, Meta(ge=5, le=64)] = 10


class Campaigns(Algorithm):
    """Finds distributed scans: quiet sources that are neighbours, or that divide a range of targets."""

    name = "campaigns"
    key = "global"
    events = "early"
    Options = CampaignOptions
    options: CampaignOptions

    def __init__(self, options: CampaignOptions, context: Context) -> None:
        super().__init__(options, context)
        self._log = ProbeLog(context.memory, context.window)
        self._tracker = CampaignTracker(context.window)
        self._answers = AnswerCache()
        self._last_search_time = 0
        self._review_times = deque([0], maxlen=RECENT_REVIEW_COUNT)

    def observe(self, connections: Records) -> Iterator[Finding]:
        self._answers.add_connections(connections)
        yield from self._tracker.apply_answers(self._answers)
        remaining = self._log.append_records(connections)
        while len(remaining):
            # The log is full. Search it before evicting probes.
            yield from self._search_log(int(remaining["time"][0]))
            self._log.evict_oldest()
            remaining = self._log.append_records(remaining)

    def review(self, now: int, final: bool) -> Iterable[Finding]:
        interval = self._compute_search_interval(now)
        self._review_times.append(now)
        if self._log.has_new_probes and (final or abs(now - self._last_search_time) >= interval):
            return self._search_log(now)
        return ()

    def _compute_search_interval(self, now: int) -> int:
        """Return the minimum time between searches, in microseconds."""
        max_interval = self.context.window // 2  # every probe is still searched twice
        if all(abs(now - time) > self.context.window // 8 for time in reversed(self._review_times)):
            # Time jumps only in historical data, where detection latency does not matter.
            return max_interval
        interval = self._log.probe_count * SECOND // SEARCHED_PROBES_PER_SECOND
        if self.context.pressure:
            interval *= OVERLOAD_INTERVAL_FACTOR
        return min(interval, max_interval)

    def _search_log(self, now: int) -> list[Finding]:
        """Search the probe log for groups, and return the findings that are new or changed."""
        self._last_search_time = now
        min_sources = self.options.min_sources
        min_targets = self.options.min_targets
        probes = self._log.select_candidates(now, min_sources, min_targets * 3 // 2)
        if len(probes) < min_targets:
            return []
        pairs = PairTable(probes)
        groups = chain(
            find_neighbour_groups(pairs, self.context.home_networks, min_sources, min_targets),
            find_range_groups(pairs, min_sources, RANGE_TARGET_FACTOR * min_targets),
        )
        findings = self._tracker.update_campaigns(pairs, groups) + self._tracker.apply_answers(self._answers)
        return list({finding.key: finding for finding in findings}.values())

    def monitor(self) -> dict[str, Any]:
        window_start = self._review_times[-1] - self.context.window
        findings = [campaign.finding for campaign in reversed(self._tracker.campaigns)]
        return {
            "campaigns": [
                {
                    "prefix": finding.subject,
                    "class": finding.label,
                    "members": len(finding.members),
                    "reason": finding.reason,
                }
                for finding in findings
                if finding.last_seen >= window_start
            ],
            "probes": self._log.probe_count,
            "probes_displaced": self._log.evicted_count,
        }

    def save(self) -> Any:
        campaigns = [
            [msgspec.to_builtins(campaign.finding), sorted(campaign.regions)]
            for campaign in self._tracker.campaigns
        ]
        return {"log": self._log.save(), "campaigns": campaigns, "answers": self._answers.save()}

    def load(self, state: Any) -> None:
        self._log.load(state["log"])
        if "answers" in state:  # not in version 1
            self._answers.load(state["answers"])
        self._tracker.campaigns = [
            Campaign(msgspec.convert(finding, Finding), set(map(tuple, regions)))
            for finding, regions in state["campaigns"]
        ]
