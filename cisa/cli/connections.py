"""The `cisa connections` command."""

import sys
from typing import Annotated

from typer import Option

from cisa.cli.options import AsJson, ConfigFile, Files, Timezone, Year
lazy from cisa.cli.reading import FileReader
lazy from cisa.config import load_config
lazy from cisa.offline.analysis import iter_events
lazy from cisa.offline.connections import write_connections
lazy from cisa.offline.prefetch import prefetch_in_thread
lazy from cisa.offline.totals import iter_connections_with_totals


def print_connections(
    files: Files,
    as_json: AsJson = False,
    unpaired: Annotated[
        bool, Option("--raw", help="Print each record as decoded, before any pairing.")
    ] = False,
    config_file: ConfigFile = None,
    timezone: Timezone = None,
    year: Year = None,
) -> None:
    """Print the connections parsed from the inputs."""
    config = load_config(config_file)
    reader = FileReader(files, config, timezone, year)
    batches = reader.iter_batches(progress=not sys.stdout.isatty())
    if as_json and not unpaired:
        batches = iter_connections_with_totals(batches, config, reader.stats)
    elif not unpaired:
        batches = (events.outcome_events for events, _ in iter_events(batches, config, reader.stats))
    write_connections(prefetch_in_thread(batches), sys.stdout.buffer, as_json=as_json)
    reader.report_stats()
