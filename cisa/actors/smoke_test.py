"""A start-up test that calls each method of a plugin on sample data, so that a broken plugin fails early.

The tested instance is discarded. `cisa.testing.check` is the thorough test.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from cisa.actors.algorithm_actor import AlgorithmActor, FaultPolicy, get_read_only_view
from cisa.actors.plugin_calls import PluginAbortError, call_with_timeout, format_error
from cisa.addresses import split_address
from cisa.algorithms.contract import Contacts, Context, Feature
from cisa.algorithms.registry import AlgorithmFactory, wrap_plugin_errors
from cisa.bus import wire
from cisa.bus.messages import IDENTITY, OPINION, ConnectionEnds, Connections, SourcesRemoved, Tick, Update
from cisa.errors import CisaError
from cisa.features.catalogue import Catalogue
from cisa.features.windows import CONTACT, FAILED
from cisa.records import RECORD, SECOND, SYN, TCP, Outcome, Records

SOURCE_COUNT = 3
CONTACTS_PER_SOURCE = 4
SAMPLE_TIME = 1_750_000_000 * SECOND
_, FIRST_SOURCE_LO = split_address("192.0.2.1")
_, FIRST_TARGET_LO = split_address("198.51.100.1")


def run_smoke_test(
    name: str, factory: AlgorithmFactory, context: Context, catalogue: Catalogue, policy: FaultPolicy
) -> None:
    """Raise `CisaError`, naming the plugin and the method, if a method fails on sample data.

    Raise `PluginAbortError` if a method stalls or exits.
    """
    strict_policy = FaultPolicy(policy.stall_seconds, contains_faults=False)
    try:
        call_methods = partial(_call_methods, name, factory, context, catalogue, strict_policy)
        call_with_timeout(call_methods, policy.long_call_timeout)
    except CisaError as error:
        # The error wrappers inside the call also wrap the abort of a nested call.
        cause: BaseException | None = error
        while cause and not isinstance(cause, PluginAbortError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise PluginAbortError(f"algorithms.{name}: a method failed on sample data: {cause}") from error


def _call_methods(
    name: str, factory: AlgorithmFactory, context: Context, catalogue: Catalogue, policy: FaultPolicy
) -> None:
    with wrap_plugin_errors(name):
        algorithm = factory(context)
        actor = AlgorithmActor(name, algorithm, factory, context, catalogue, policy, classifier_index=0)
        for feature in algorithm.features:
            if isinstance(feature, Feature):
                with _wrap_step_errors(f"the feature {feature.name}"):
                    _compute_sample_feature(feature)
        if algorithm.classes:
            with _wrap_step_errors("`judge`"):
                actor.handle_message(_build_sample_update(len(catalogue.names), algorithm.min_attempts))
        if Connections in actor.event_topics:
            with _wrap_step_errors("`observe`"):
                actor.handle_message(Connections(_build_sample_records(), 0))
        if ConnectionEnds in actor.event_topics:
            with _wrap_step_errors("`observe`"):
                actor.handle_message(ConnectionEnds(_build_sample_records()))
        with _wrap_step_errors("`review`"):
            actor.handle_message(Tick(0, SAMPLE_TIME))
        with _wrap_step_errors("`monitor`"):
            actor.get_summary()
        with _wrap_step_errors("`save`"):
            state = actor.save_state()
        if algorithm.classes:
            with _wrap_step_errors("`forget`"):
                actor.handle_message(SourcesRemoved(np.arange(SOURCE_COUNT)))
        if state is not None:
            restarted = factory(context)
            with _wrap_step_errors("`load`"):
                restarted.load(wire.decode_state(memoryview(state)))


@contextmanager
def _wrap_step_errors(step_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CisaError(f"{step_name} failed on sample data: {format_error(error)}") from error


def _compute_sample_feature(feature: Feature) -> None:
    rows = np.zeros(SOURCE_COUNT * CONTACTS_PER_SOURCE, CONTACT)
    rows["dst_lo"] = FIRST_TARGET_LO + np.arange(len(rows))
    rows["last"] = SAMPLE_TIME
    rows["tries"] = 1
    rows["port"] = 22
    rows["proto"] = TCP
    rows["state"] = FAILED
    starts = CONTACTS_PER_SOURCE * np.arange(SOURCE_COUNT + 1)
    column = np.empty(SOURCE_COUNT)
    # The assignment raises unless the result is numeric and broadcasts to one value per source.
    column[:] = feature.compute(Contacts(get_read_only_view(rows), starts))


def _build_sample_update(feature_count: int, min_attempts: int) -> Update:
    slots = np.arange(SOURCE_COUNT)
    identities = np.zeros(SOURCE_COUNT, IDENTITY)
    identities["lo"] = FIRST_SOURCE_LO + slots
    identities["level"] = 4
    identities["attempts"] = max(CONTACTS_PER_SOURCE, min_attempts)
    identities["first_seen"] = SAMPLE_TIME
    identities["last_seen"] = SAMPLE_TIME
    return Update(
        slots=slots,
        serials=slots + 1,
        identities=identities,
        features=np.ones((SOURCE_COUNT, feature_count), np.float32),
        previous=np.zeros(SOURCE_COUNT, OPINION),
        pending_since=np.zeros(SOURCE_COUNT),
    )


def _build_sample_records() -> Records:
    indices = np.arange(SOURCE_COUNT * CONTACTS_PER_SOURCE)
    records = np.zeros(len(indices), RECORD)
    records["time"] = SAMPLE_TIME
    records["src_lo"] = FIRST_SOURCE_LO + indices // CONTACTS_PER_SOURCE
    records["dst_lo"] = FIRST_TARGET_LO + indices
    records["src_port"] = 40000
    records["dst_port"] = 22
    records["proto"] = TCP
    records["flags"] = SYN
    records["outcome"] = Outcome.REFUSED
    records["count"] = 1
    return records
