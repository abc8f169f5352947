"""Mining, training and comparison on stored connections. They run in the builder's child process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cisa.builder.jobs import Job, MiningJob, TrainingJob
from cisa.builder.labelling import label_connections
from cisa.builder.outcomes import iter_outcomes
from cisa.builder.workspace import CandidateFeature, Draft, ModelRecord, Score
from cisa.bus.messages import Finding
from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE, WINDOWS, BasicFeature, TrafficFeature
from cisa.features.connections.columns import Column
from cisa.features.connections.definitions import Definitions
from cisa.history.reader import read_records
from cisa.incidents.verdicts import to_datetime
from cisa.inputs.table.flows import Events
from cisa.learning.data.table import Table
from cisa.learning.data.traffic import build_traffic_table
from cisa.learning.light.ensemble import create_detector
from cisa.learning.mining.auto import Traffic, run_auto_focus
from cisa.learning.mining.patterns import SearchSettings
from cisa.learning.model.costs import Costs, load_default_costs, read_costs
from cisa.learning.model.schema import Model, load_model, save_model
from cisa.learning.training.retraining import attach_history
from cisa.learning.training.settings import Settings
from cisa.learning.training.trainer import train_model
from cisa.records import SECOND, Array, Records, take_rows

TRAINING_FRACTION = 0.7  # of each class, in time order; the rest is held out for the comparison
MIN_CLASS_CONNECTIONS = 10  # a smaller class is left unlabelled
BATCH_SIZE = 1 << 14


@dataclass(frozen=True)
class _Split:
    """The labels of connections, and the indices of the two labelled parts."""

    labels: Column
    training_rows: Array
    held_out_rows: Array


@dataclass(frozen=True)
class _Sample:
    traffic: Traffic
    outcomes: list[tuple[Finding, bool | None]]
    since: int
    until: int

    def split_connections(self, connections: Records) -> _Split:
        labels = label_connections(connections, self.outcomes)
        training_parts = []
        held_out_parts = []
        for code in range(len(labels.categories or ())):
            rows = np.flatnonzero(labels.values == code)
            if len(rows) >= MIN_CLASS_CONNECTIONS:
                training_count = round(TRAINING_FRACTION * len(rows))
                training_parts.append(rows[:training_count])
                held_out_parts.append(rows[training_count:])
            elif code == 0:
                raise CisaError(
                    f"the range needs {MIN_CLASS_CONNECTIONS} normal connections, got {len(rows)}"
                )
            else:
                labels.values[rows] = np.nan
        if len(training_parts) < 2:
            raise CisaError(
                f"no attack class has {MIN_CLASS_CONNECTIONS} labelled connections in the range; "
                "resolve an incident of that time as a true positive"
            )
        return _Split(
            labels, np.sort(np.concatenate(training_parts)), np.sort(np.concatenate(held_out_parts))
        )

    def build_table(self, names: Sequence[str], constructed: Definitions) -> tuple[Table, Records]:
        return build_traffic_table(self.traffic.events, self.traffic.handshake_timeout, names, constructed)


def _read_sample(job: Job, since: int | None, until: int | None) -> _Sample:
    records = read_records(
        job.state_directory,
        None if since is None else to_datetime(since),
        None if until is None else to_datetime(until),
    )
    if not len(records):
        raise CisaError("no connection is stored in the range")
    # A stored row has both the outcome and the totals, so it serves as both events of its connection.
    batches = (records[start : start + BATCH_SIZE] for start in range(0, len(records), BATCH_SIZE))
    traffic = Traffic("the history", [Events(batch, batch) for batch in batches], job.answer_seconds)
    first_time = int(records["time"][0])
    last_time = int(records["time"][-1])
    outcomes = list(iter_outcomes(Path(job.state_directory), first_time, last_time))
    return _Sample(traffic, outcomes, first_time, last_time)


def _read_job_costs(job: Job, base: Costs) -> Costs:
    return read_costs(Path(job.costs_file) if job.costs_file else None, base)


def _describe_traffic_feature(feature: TrafficFeature) -> str:
    window = WINDOWS[feature.window]
    statistic = "count of" if feature.field == "all" else f"fraction with {feature.field} among"
    extent = f"{window.duration // SECOND} s" if window.duration else f"{window.max_connections} connections"
    return (
        f"{statistic} connections to the same {'host' if window.by_host else 'service'} in the last {extent}"
    )


def mine_features(job: MiningJob) -> Draft:
    """Mine the training part of the range, and propose the features that lower the validation cost."""
    sample = _read_sample(job, job.since, job.until)
    split = sample.split_connections(sample.traffic.build_connections())
    training_labels = split.labels._replace(values=split.labels.values.copy())
    training_labels.values[split.held_out_rows] = np.nan
    costs = _read_job_costs(job, load_default_costs())
    result = run_auto_focus(
        sample.traffic, None, lambda _: training_labels, "attack", {}, SearchSettings(), costs
    )

    selected_names = result.selection.feature_names
    features = [
        CandidateFeature(name, definition.description, name in selected_names, definition, str(pattern))
        for name, (definition, pattern) in result.constructed_features.items()
    ]
    features += [
        CandidateFeature(name, _describe_traffic_feature(feature), name in selected_names)
        for name, feature in CATALOGUE.items()
        if isinstance(feature, TrafficFeature)
    ]
    codes = split.labels.values
    counts = np.bincount(codes[~np.isnan(codes)].astype(np.intp)).tolist()
    return Draft(
        since=sample.since,
        until=sample.until,
        class_counts={
            name: count for name, count in zip(split.labels.categories or (), counts, strict=False) if count
        },
        unlabelled_count=int(np.isnan(codes).sum()),
        pattern_count=sum(len(mining_result.patterns) for mining_result in result.mining_results),
        initial_cost=result.selection.initial_cost,
        final_cost=result.selection.final_cost,
        features=tuple(sorted(features, key=lambda feature: not feature.is_selected)),
    )


def _score_model(model: Model, costs: Costs, table: Table, connections: Records, split: _Split) -> Score:
    """Score `model` on the held-out rows. Any attack class counts as a detection, whatever its name."""
    rows = split.held_out_rows
    held_out = table.take_rows(rows)
    absent_column = Column(np.full(len(rows), np.nan), None)
    columns = dict.fromkeys(model.get_required_features(), absent_column) | held_out.columns
    predictions = create_detector(model, costs).predict(replace(held_out, columns=columns))
    is_flagged = predictions.decision > 0
    is_attack = split.labels.values[rows] > 0
    false_alarms = take_rows(connections, rows[is_flagged & ~is_attack])
    return Score(
        attack_count=int(is_attack.sum()),
        detected_count=int((is_flagged & is_attack).sum()),
        normal_count=int((~is_attack).sum()),
        false_alarm_count=len(false_alarms),
        flagged_host_count=len(
            np.unique(np.column_stack([false_alarms["src_hi"], false_alarms["src_lo"]]), axis=0)
        ),
        feature_cost=round(float(predictions.cost.mean()), 2),
    )


def _score_running_model(job: TrainingJob, sample: _Sample, split: _Split) -> Score | None:
    if not job.running_file:
        return None
    model = load_model(Path(job.running_file))
    table, connections = sample.build_table(tuple(CATALOGUE), model.constructed)
    return _score_model(model, _read_job_costs(job, model.costs), table, connections, split)


def train_candidate(job: TrainingJob) -> ModelRecord:
    """Train on the draft's selected features, write the model, and score it beside the running one."""
    sample = _read_sample(job, job.draft.since, job.draft.until)
    selected = [feature for feature in job.draft.features if feature.is_selected]
    constructed = {feature.name: feature.definition for feature in selected if feature.definition}
    names = [name for name, feature in CATALOGUE.items() if isinstance(feature, BasicFeature)]
    names += [feature.name for feature in selected if not feature.definition]
    table, connections = sample.build_table(names, constructed)
    split = sample.split_connections(connections)

    costs = _read_job_costs(job, load_default_costs())
    training_table = replace(table, labels=split.labels).take_rows(split.training_rows)
    settings = Settings(max_false_alarm_rate=0) if constructed else Settings()  # as `cisa train --auto`
    model = attach_history(train_model(training_table, costs, settings), training_table, settings)
    model = model.with_definitions(constructed)
    score = _score_model(model, costs, table, connections, split)
    running_score = _score_running_model(job, sample, split)
    save_model(model, Path(job.output_file))
    return ModelRecord(
        id=job.model_id,
        since=sample.since,
        until=sample.until,
        classes=model.classes,
        features=tuple(sorted(model.get_required_features())),
        training_count=len(training_table),
        score=score,
        running_name=job.running_name,
        running_score=running_score,
    )
