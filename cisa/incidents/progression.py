"""Attack progressions: the stages that one host passed through, first as a target and then as a source."""

from collections import OrderedDict
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from cisa.bus.messages import Finding, Severity
from cisa.incidents.incident import SCANS, SEVERITIES, Incident

MAX_TARGETS = 5000  # per stage
MAX_STEPS_PER_TARGET = 4
HIGH_SEVERITY_STEP_COUNT = 3


class Stage(IntEnum):
    """The stages of an intrusion, in their usual order."""

    SCAN = 0
    BRUTE_FORCE = 1
    COMMAND_AND_CONTROL = 2
    INSIDE_SCAN = 3
    INSIDE_BRUTE_FORCE = 4
    LATERAL_MOVEMENT = 5
    EXFILTRATION = 6


# By class: the stage if the source is outside, the stage if it is inside, and the source's action.
_ACTIONS = {
    **dict.fromkeys(SCANS, (Stage.SCAN, Stage.INSIDE_SCAN, "scanned")),
    "brute_force": (Stage.BRUTE_FORCE, Stage.INSIDE_BRUTE_FORCE, "guessed passwords"),
    "watchlist": (Stage.COMMAND_AND_CONTROL, Stage.COMMAND_AND_CONTROL, "contacted a listed address"),
    "beacon": (Stage.COMMAND_AND_CONTROL, Stage.COMMAND_AND_CONTROL, "began beaconing"),
    "tunnel": (Stage.COMMAND_AND_CONTROL, Stage.COMMAND_AND_CONTROL, "opened a tunnel"),
    "lateral_movement": (Stage.LATERAL_MOVEMENT, Stage.LATERAL_MOVEMENT, "moved laterally"),
    "exfiltration": (Stage.EXFILTRATION, Stage.EXFILTRATION, "uploaded unusual amounts of data"),
}
_TARGET_PHRASES = {Stage.SCAN: "was scanned by", Stage.BRUTE_FORCE: "had its passwords guessed at by"}


class Step(NamedTuple):
    stage: Stage
    first_seen: int
    last_seen: int
    incident_id: str
    phrase: str  # completes a sentence that begins with the host
    is_target: bool = False


class Progression(NamedTuple):
    host: str
    steps: list[Step]  # at least two, in order

    def format_sentence(self) -> str:
        return f"{self.host} {', then '.join(step.phrase for step in self.steps)}."

    def raise_severity(self, severity: Severity) -> Severity:
        """Return the severity of the last step, given its own `severity`.

        Scanning and then guessing from outside is routine on the Internet, so it raises nothing.
        """
        if self.steps[-1].stage <= Stage.BRUTE_FORCE:
            return severity
        if len(self.steps) >= HIGH_SEVERITY_STEP_COUNT or severity == "high":
            return "high"
        return SEVERITIES[SEVERITIES.index(severity) + 1]


def _get_target_hosts(finding: Finding) -> set[str]:
    """Return the example target and the hosts of `answered`, such as "[2001:db8::1]:22/tcp"."""
    hosts = {finding.dest_ip} if finding.dest_ip else set()
    for target in finding.answered:
        endpoint, _, protocol = target.rpartition("/")
        hosts.add(endpoint.rpartition(":")[0].strip("[]") if protocol in ("tcp", "udp", "sctp") else endpoint)
    return hosts


def _build_source_step(incident: Incident, is_inside: bool) -> Step | None:
    finding = incident.finding
    if finding.kind != "source" or finding.label not in _ACTIONS or incident.withdrawn is not None:
        return None
    outside_stage, inside_stage, phrase = _ACTIONS[finding.label]
    stage = inside_stage if is_inside else outside_stage
    return Step(stage, finding.first_seen, finding.last_seen, incident.id, phrase)


class ProgressionIndex:
    """The recent scans and brute-force attacks by target host."""

    def __init__(self, window: int) -> None:
        """Consecutive steps of a progression are at most `window` microseconds apart."""
        self._window = window
        # One table per stage, so that a storm of scans cannot evict brute-force targets.
        self._steps = {stage: OrderedDict[str, list[Step]]() for stage in _TARGET_PHRASES}

    def record_targets(self, incident: Incident) -> None:
        """Index `incident` under the hosts that it attacked, or remove it if it was withdrawn."""
        finding = incident.finding
        if finding.kind == "target" or finding.label not in _ACTIONS:
            return
        stage = _ACTIONS[finding.label][0]
        if stage not in self._steps:
            return
        table = self._steps[stage]
        phrase = f"{_TARGET_PHRASES[stage]} {finding.subject}"
        new_step = Step(stage, finding.first_seen, finding.last_seen, incident.id, phrase, is_target=True)
        for host in _get_target_hosts(finding):
            steps = [
                step
                for step in table.pop(host, ())
                if step.incident_id != incident.id and finding.first_seen - step.last_seen <= self._window
            ]
            if incident.withdrawn is None and not incident.suppressed:
                steps.append(new_step)
            if len(steps) > MAX_STEPS_PER_TARGET:
                del steps[1]  # the oldest step stays, because it precedes the most later steps
            table[host] = steps
            if len(table) > MAX_TARGETS:
                table.popitem(last=False)

    def has_target(self, host: str) -> bool:
        return host in self._steps[Stage.BRUTE_FORCE]

    def find_progression(
        self, incident: Incident, others: Sequence[Incident], *, is_inside: bool
    ) -> Progression | None:
        """Return the progression that ends in `incident`. `others` are the incidents of the same source."""
        last_step = _build_source_step(incident, is_inside)
        if last_step is None:
            return None
        host = incident.finding.subject
        candidates = [step for table in self._steps.values() for step in table.get(host, ())]
        for other in others:
            if not other.suppressed and (step := _build_source_step(other, is_inside)):
                candidates.append(step)
        steps = [last_step]
        for step in sorted(candidates, reverse=True):
            if self._can_precede(step, steps[0]):
                steps.insert(0, step)
        return Progression(host, steps) if len(steps) > 1 else None

    def _can_precede(self, step: Step, successor: Step) -> bool:
        # Every exposed host is scanned, so that counts only as the preparation of a brute-force attack.
        if step.is_target and step.stage == Stage.SCAN and not successor.is_target:
            return False
        is_in_order = step.stage < successor.stage and step.first_seen <= successor.first_seen
        return is_in_order and successor.first_seen - step.last_seen <= self._window
