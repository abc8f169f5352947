"""The actor that wraps one algorithm: it translates messages into calls and contains their faults."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from cisa.actors.explainer import Explainer
from cisa.actors.plugin_calls import (
    LIVE_TIMEOUT_SECONDS,
    LONG_CALL_FACTOR,
    PluginAbortError,
    PluginStallError,
    call_with_timeout,
    format_error,
    is_interrupt,
)
from cisa.algorithms.contract import Algorithm, Context, Feature, Finding, Opinion, Sources
from cisa.algorithms.registry import BUILT_IN, AlgorithmFactory
from cisa.bus.messages import (
    OPINION,
    Attention,
    ClassificationResult,
    ConnectionEnds,
    Connections,
    Message,
    SourcesRemoved,
    Tick,
    Update,
)
from cisa.bus.validation import (
    encode_algorithm_state,
    normalize_attention,
    normalize_finding,
    normalize_monitor,
)
from cisa.bus.wire import decode_state
from cisa.features.catalogue import Catalogue
from cisa.inputs.table.ring import EndEvents
from cisa.records import REVISION, Array, drop_address_resolution, drop_marked

log = logging.getLogger(__name__)

_END_EVENTS: dict[str | None, EndEvents] = {
    "end": EndEvents.ALL,
    "both": EndEvents.ALL,
    "sessions": EndEvents.SESSIONS,
}

MAX_RESULTS_PER_CALL = 10_000


def get_read_only_view(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def collect_plugin_features(algorithms: Iterable[Algorithm]) -> list[Feature]:
    """Return the distinct features that `algorithms` define themselves, in declaration order."""
    declared = (feature for algorithm in algorithms for feature in algorithm.features)
    return list(dict.fromkeys(feature for feature in declared if isinstance(feature, Feature)))


def _clamp_to_unit_interval(values: ArrayLike) -> Any:
    """Clamp `values` to [0, 1]. Unlike `np.clip`, this maps NaN to 0."""
    return np.fmin(np.fmax(values, 0), 1)


@dataclass(frozen=True)
class FaultPolicy:
    """How actors treat an algorithm that fails or stalls."""

    stall_seconds: float
    is_offline: bool = False  # no supervised thread runs the actor, so it times out every plugin call itself
    contains_faults: bool = True  # if false, a fault is raised to the caller

    @property
    def long_call_timeout(self) -> float:
        return LONG_CALL_FACTOR * self.stall_seconds


def combine_end_events(actors: Iterable[AlgorithmActor]) -> int:
    """Return the union of the `EndEvents` flags that `actors` need."""
    return sum({actor.needs_end_events for actor in actors})


def create_algorithm(
    name: str, factory: AlgorithmFactory, context: Context, policy: FaultPolicy
) -> Algorithm:
    """Call `factory`. Raise `PluginAbortError`, naming the plugin, if its constructor stalls or exits."""
    if name in BUILT_IN:
        return factory(context)
    try:
        return call_with_timeout(partial(factory, context), policy.long_call_timeout)
    except PluginAbortError as error:
        raise PluginAbortError(f"algorithms.{name}: the constructor failed: {error}") from error


class AlgorithmActor:
    """An algorithm instance, with the factory and the saved state that restart it after a failure.

    This is the only caller of an algorithm's methods, and it validates everything that they return.
    """

    def __init__(
        self,
        name: str,
        algorithm: Algorithm,
        factory: AlgorithmFactory,
        context: Context,
        catalogue: Catalogue,
        policy: FaultPolicy,
        *,
        classifier_index: int | None,
        startup_error: str = "",
    ) -> None:
        """Wrap `algorithm`, which `factory` creates again after a failure.

        `classifier_index` is its column in the matrix of opinions, or None if it classifies no sources.
        With a `startup_error`, `algorithm` is a placeholder, and the actor only retains the saved state.
        """
        self.name = name
        self.algorithm = algorithm
        self.context = context
        self.policy = policy
        self.is_disabled = bool(startup_error)  # until the process restarts
        self.failure_count = int(self.is_disabled)
        self.stall_count = 0  # of the calls that this actor timed out itself
        self.last_failure = startup_error
        self.saved_state: msgspec.Raw | None = None  # encoded, so that no instance can change it
        self._factory = factory
        self._is_plugin = name not in BUILT_IN
        self._column_by_name = catalogue.column_by_name
        self._classifier_index = -1 if classifier_index is None else classifier_index
        self._explainer = self._create_explainer()

    @property
    def event_topics(self) -> list[type[Message]]:
        """The topics of the connection events that the algorithm observes."""
        topics: list[type[Message]] = []
        if self.algorithm.events in ("early", "both"):
            topics.append(Connections)
        if self.needs_end_events:
            topics.append(ConnectionEnds)
        return topics

    @property
    def needs_end_events(self) -> int:
        """The `EndEvents` flags of the events that the flow table must emit for the algorithm."""
        return _END_EVENTS.get(self.algorithm.events, EndEvents.NONE)

    def handle_message(self, message: Message) -> Sequence[Message]:
        """Pass `message` to the algorithm, and return the replies to publish."""
        algorithm = self.algorithm
        match message:
            case Update():
                result = self._call_guarded(lambda: self._classify_sources(message))
                return [result or self.build_unchanged_result(message)]
            case Connections(records):
                connections = message.connections
                if getattr(algorithm, "sees_volume_samples", False):
                    connections = drop_address_resolution(records)
                if len(connections):
                    return self._collect_replies(lambda: algorithm.observe(get_read_only_view(connections)))
            case ConnectionEnds(records):
                ends = records if algorithm.events == "sessions" else drop_marked(records, REVISION)
                if len(ends):
                    return self._collect_replies(lambda: algorithm.observe_ends(get_read_only_view(ends)))
            case Tick(input_id, now, final):
                self.context.tick_input_id = input_id
                return self._collect_replies(lambda: algorithm.review(now, final))
            case SourcesRemoved(slots):
                self._call_guarded(lambda: algorithm.forget(get_read_only_view(slots)))
        return []

    def build_unchanged_result(self, update: Update) -> ClassificationResult:
        """Repeat the previous opinions, so that an `update` that failed does not stay in flight."""
        recompute = np.zeros(len(update.slots), np.bool_)
        return self._build_result(update, update.previous, recompute)

    def explain_opinion(self, features: dict[str, float], opinion: Opinion) -> str:
        """Return the algorithm's reason for `opinion`, or a generic one. Any thread may call this."""
        reason = None
        try:
            if not self._is_plugin:
                return self.algorithm.explain(features, opinion)
            if not self.is_disabled:
                reason = self._explainer.get_reason(partial(self.algorithm.explain, dict(features), opinion))
        except Exception as error:
            # Features can be purged between the classification and this call.
            is_purged = isinstance(error, KeyError) and str(error).strip("'") in self._column_by_name
            if not is_purged:
                self._record_failure(error, "could not explain an opinion")
        return f"The {self.name} algorithm calls it {opinion.label}." if reason is None else reason

    def get_summary(self) -> dict[str, Any]:
        return self._call_guarded(self._build_summary) or {}

    def save_state(self) -> msgspec.Raw | None:
        """Return the encoded state, or the previous one if `save` fails or returns None."""
        if state := self._call_guarded(self._encode_current_state, is_long_call=True):
            self.saved_state = state
        return self.saved_state

    def load_state(self, state: Any) -> None:
        """Load the decoded `state`, and retain it for restarts if loading succeeds."""
        if state is not None:
            self._load_encoded_state(self._call_validator(encode_algorithm_state, state, verify=False))

    def replace_algorithm(self, algorithm: Algorithm, factory: AlgorithmFactory, policy: FaultPolicy) -> None:
        """Switch to `algorithm`, which has new options, and transfer the current state to it."""
        state = self.save_state()
        self.algorithm = algorithm
        self.policy = policy
        self._factory = factory
        self._explainer = self._create_explainer()
        self._load_encoded_state(state)

    def restart_algorithm(self) -> None:
        """Create a new instance from the saved state. If that fails, keep the current instance."""
        try:
            algorithm = create_algorithm(self.name, self._factory, self.context, self.policy)
            if (state := self.saved_state) is not None:
                self._call_timed(lambda: algorithm.load(decode_state(memoryview(state))))
            self.algorithm = algorithm
        except Exception:
            self.saved_state = None  # the saved state may be the cause

    def _create_explainer(self) -> Explainer:
        if self.policy.is_offline:
            return Explainer(self.policy.stall_seconds, is_rate_limited=False)
        return Explainer(min(self.policy.stall_seconds, LIVE_TIMEOUT_SECONDS), is_rate_limited=True)

    def _build_summary(self) -> dict[str, Any] | None:
        summary = self.algorithm.monitor()
        return self._call_validator(normalize_monitor, summary) if self._is_plugin else summary

    def _encode_current_state(self) -> msgspec.Raw | None:
        state = self.algorithm.save()
        if state is None:
            return None
        return self._call_validator(encode_algorithm_state, state, verify=self._is_plugin)

    def _load_encoded_state(self, state: msgspec.Raw | None) -> None:
        if state is None:
            return

        def load_state() -> bool:
            self.algorithm.load(decode_state(memoryview(state)))
            return True

        if self.is_disabled or self._call_guarded(load_state, is_long_call=True):
            self.saved_state = state

    def _classify_sources(self, update: Update) -> ClassificationResult:
        sources = Sources(
            get_read_only_view(update.slots),
            get_read_only_view(update.identities),
            get_read_only_view(update.previous),
            get_read_only_view(update.features),
            self._column_by_name,
        )
        raw_opinions = self.algorithm.judge(sources)
        labels = np.asarray(raw_opinions.label)
        if labels.dtype.kind == "f" and (np.trunc(labels) != labels).any():
            raise ValueError("label must be an index into `classes`, got a fraction or NaN")
        labels = labels.astype(np.int64, copy=False)
        class_count = len(self.algorithm.classes)
        if labels.min() < 0 or labels.max() >= class_count:
            raise ValueError(
                f"label must be an index into `classes`, in [0, {class_count - 1}], "
                f"got [{labels.min()}, {labels.max()}]"
            )
        opinions = np.empty(len(update.slots), OPINION)
        opinions["label"] = labels + 1
        opinions["level"] = update.identities["level"]
        opinions["modifiers"] = raw_opinions.modifiers
        opinions["detail"] = raw_opinions.detail
        opinions["confidence"] = _clamp_to_unit_interval(raw_opinions.confidence)
        opinions["priority"] = _clamp_to_unit_interval(raw_opinions.priority)
        recompute = np.empty(len(update.slots), np.bool_)
        recompute[:] = raw_opinions.recompute
        return self._build_result(update, opinions, recompute)

    def _build_result(self, update: Update, opinions: Array, recompute: Array) -> ClassificationResult:
        return ClassificationResult(
            self._classifier_index, update.slots, update.serials, opinions, recompute, update.pending_since
        )

    def _collect_replies(self, call: Callable[[], Iterable[Finding | Attention]]) -> list[Message]:
        return self._call_guarded(lambda: self._normalize_results(call())) or []

    def _normalize_results(self, results: Iterable[Finding | Attention]) -> list[Message]:
        """Return the valid findings, labelled with the algorithm's name, then the `Attention` messages."""
        bounded_results = list(islice(results, MAX_RESULTS_PER_CALL + 1))
        if len(bounded_results) > MAX_RESULTS_PER_CALL:
            raise ValueError(f"one call returned more than {MAX_RESULTS_PER_CALL} findings")
        findings: list[Message] = []
        priority_boosts: list[Message] = []
        for result in bounded_results:
            if not isinstance(result, Attention):
                if finding := self._call_validator(normalize_finding, result):
                    findings.append(replace(finding, algorithm=self.name))
            elif attention := self._call_validator(normalize_attention, result):
                priority_boosts.append(attention)
        return findings + priority_boosts

    def _call_validator[T](self, validate: Callable[..., T], value: object, **options: bool) -> T | None:
        """Return the validated `value`, or count a failure and return None. The algorithm keeps its state."""
        try:
            return validate(value, **options)
        except ValueError as error:
            self._record_failure(error, "returned an invalid value, which was dropped")
            return None

    def _call_timed[T](self, call: Callable[[], T]) -> T:
        return call_with_timeout(call, self.policy.long_call_timeout) if self._is_plugin else call()

    def _call_guarded[T](self, call: Callable[[], T], *, is_long_call: bool = False) -> T | None:
        """Return the result of `call`. If it fails, restart the algorithm and return None.

        A long call has a timeout in the daemon too, since it also runs outside the algorithm's thread.
        """
        if self.is_disabled:
            return None
        try:
            return self._call_timed(call) if is_long_call or self.policy.is_offline else call()
        except BaseException as error:
            if is_interrupt(error):
                raise
            if isinstance(error, PluginStallError) and self.policy.is_offline:
                self.is_disabled = True
                self._record_failure(error, "is off for the rest of the input")
                return None
            self._record_failure(error, "failed and was restarted")
        # Outside the handler, whose traceback would keep the failed instance in memory.
        self.restart_algorithm()
        return None

    def _record_failure(self, error: BaseException, consequence: str) -> None:
        if not self.policy.contains_faults:
            raise error
        self.failure_count += 1
        self.stall_count += isinstance(error, PluginStallError)
        self.last_failure = format_error(error)
        # Log only at powers of two, so that an algorithm that always fails cannot flood the log.
        if self.failure_count.bit_count() == 1 or self.is_disabled:
            log.warning("algorithm %s %s: %s", self.name, consequence, self.last_failure)
