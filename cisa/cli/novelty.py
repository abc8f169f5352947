"""The `cisa novelty` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option
lazy import polars as pl

from cisa.cli.printing import print_table
from cisa.errors import CisaError
lazy from cisa.algorithms.curiosity.agents import AGENTS, get_agent_parameters
lazy from cisa.algorithms.curiosity.evaluation import TABLE_HEADER, iter_result_tables
lazy from cisa.algorithms.curiosity.kdd import compute_distance_to_previous, score_records
lazy from cisa.learning.data.kdd import LABEL, read_kdd

DEFAULT_AGENT = "kmeans-c"


def score_novelty(
    paths: Annotated[list[Path], Argument(metavar="DATA...", help="KDD-format files, read as one stream.")],
    agent: Annotated[
        str, Option(metavar="NAME", help="som-i, som-n, kmeans-n, sart-n or kmeans-c.")
    ] = DEFAULT_AGENT,
    on_events: Annotated[
        bool, Option("--events", help="Score the change from one record to the next.")
    ] = False,
    as_tables: Annotated[
        bool, Option("--tables", help="Measure every agent against the labels, beside the paper's figures.")
    ] = False,
) -> None:
    """Print a curiosity score for each record, in one pass and without labels."""
    try:
        parameters = get_agent_parameters(agent, on_events=on_events)
    except ValueError as error:
        raise BadParameter(str(error), param_hint="--agent") from None
    frames = [read_kdd(path) for path in paths]
    records = pl.concat(frames, how="diagonal")
    if not as_tables:
        scores = pl.DataFrame(score_records(records, parameters))
        sys.stdout.write(scores.write_csv(include_header=False, float_precision=6, float_scientific=False))
        return
    for path, frame in zip(paths, frames, strict=True):
        if LABEL not in frame:
            raise CisaError(f"{path}: --tables needs a label on each record")
    _print_result_tables(records, on_events)


def _print_result_tables(records: pl.DataFrame, on_events: bool) -> None:
    scores = {
        name: score_records(records, get_agent_parameters(name, on_events=on_events)) for name in AGENTS
    }
    scores["distance to previous"] = compute_distance_to_previous(records)
    for title, rows in iter_result_tables(records[LABEL], scores):
        print(title)
        print_table(TABLE_HEADER, rows)
        print()
    print("Per cent above the threshold: of each attack run's first record, and of all normal records.")
    print(
        "TO MATCH: the false positives it takes to detect as much as the paper's KMEANS-N in each category."
    )
