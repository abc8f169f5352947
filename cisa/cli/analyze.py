"""The `cisa analyze` command."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option
lazy from msgspec.structs import replace

from cisa.cli.options import AsJson, ConfigFile, Files, Timezone, Year
from cisa.cli.printing import RowSpool, format_class, print_json_lines, print_table
lazy from cisa.actors.verdict_history import VerdictHistory
lazy from cisa.cli.reading import FileReader
lazy from cisa.config import load_config
lazy from cisa.incidents.verdicts import Verdict
lazy from cisa.offline.analysis import Analysis
lazy from cisa.offline.html_report import HtmlReport
lazy from cisa.offline.warm_up import compile_in_parallel

MAX_UNFLAGGED_ROWS = 20

_NO_SEVERITY = "-"
_SEVERITY_ORDER = ("high", "medium", "low", "suppressed", _NO_SEVERITY)
_HTML_DOCTYPE = b"<!doctype html>"

HtmlFile = Annotated[
    Path | None, Option("--html", metavar="OUT", help="Also write the console's views as one file.")
]


def analyze_files(
    files: Files,
    as_json: AsJson = False,
    include_all: Annotated[bool, Option("--all", help="List normal and too-early sources too.")] = False,
    show_clusters: Annotated[bool, Option("--clusters", help="Also print the clusters of sources.")] = False,
    html_file: HtmlFile = None,
    config_file: ConfigFile = None,
    timezone: Timezone = None,
    year: Year = None,
) -> None:
    """Give the most severe verdict that each source reached."""
    config = load_config(config_file)
    if not (as_json or show_clusters or html_file):
        # This output omits clusters. Configured options take precedence, so they are still validated.
        config = replace(config, algorithms={"clusters": {"enabled": False}} | config.algorithms)
    reader = FileReader(files, config, timezone, year)
    analysis = Analysis(config, include_all=include_all, history=VerdictHistory() if html_file else None)
    if html_file:
        _validate_html_path(html_file)
        html_report = HtmlReport(analysis)
    with compile_in_parallel():
        analysis.run(reader.iter_batches(), reader.stats)
    if html_file:
        html_report.add_verdicts(analysis.report.iter_verdicts(include_all=include_all))
        html = html_report.render_html(reader.get_file_stats())
        html_file.write_text(html, encoding="utf-8", errors="replace")
    if as_json:
        print_json_lines(analysis.report.iter_verdicts(include_all=include_all))
    else:
        omitted_counts = {} if include_all else analysis.report.limit_unflagged(MAX_UNFLAGGED_ROWS)
        _print_verdicts(analysis.report.iter_verdicts(include_all=include_all), omitted_counts)
        if show_clusters:
            _print_clusters(analysis.summaries.get("clusters", {}))
    reader.report_stats()


def _validate_html_path(path: Path) -> None:
    """Reject a `path` that cannot be created, or an existing file that is not HTML.

    Without this check, `--html *.log` would overwrite the first log.
    """
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        with path.open("rb") as file:
            prefix = file.read(len(_HTML_DOCTYPE))
        if prefix.lower() not in (b"", _HTML_DOCTYPE):
            raise BadParameter(
                f"{path} exists and is not HTML; refusing to overwrite it", param_hint="--html"
            )
    if path.is_dir() or not path.parent.is_dir():
        raise BadParameter(f"{path} must be a file in an existing directory", param_hint="--html")


def _print_clusters(summary: dict[str, Any]) -> None:
    """Print the clusters, largest first. Cluster 0, the unassigned sources, comes last."""
    clusters = sorted(
        summary.get("clusters", ()), key=lambda cluster: (not cluster["id"], -cluster["sources"])
    )
    print()
    if not any(cluster["id"] for cluster in clusters):
        print("No clusters found.")
        return
    rows = (
        (cluster["id"], f"{cluster['sources']:,}", f"{cluster['share_of_attempts']:.1%}", cluster["profile"])
        for cluster in clusters
    )
    print_table(("CLUSTER", "SOURCES", "ATTEMPTS", "BEHAVIOUR IN THE LAST WINDOW"), rows)


def _get_table_entries(verdict: Verdict) -> Sequence[Verdict]:
    return verdict["incidents"] if verdict.get("incidents") else (verdict,)


def _format_source(verdict: Verdict) -> str:
    """Return the cell of the SOURCE column. The subject of a `target` verdict is the victim."""
    return f"many -> {verdict['source']}" if verdict.get("kind") == "target" else verdict["source"]


def _print_verdicts(verdicts: Iterable[Verdict], omitted_counts: dict[str, int]) -> None:
    """Print a row per incident or unflagged source by severity, then `omitted_counts`, then the totals."""
    spools = {severity: RowSpool() for severity in _SEVERITY_ORDER}
    for verdict in chain.from_iterable(map(_get_table_entries, verdicts)):
        severity = "suppressed" if "suppressed" in verdict else verdict.get("severity", _NO_SEVERITY)
        row = (_format_source(verdict), format_class(verdict), severity, verdict["level"], verdict["reason"])
        spools[severity].append_row(row)
    if any(spool.row_count for spool in spools.values()):
        header = ("SOURCE", "CLASS", "SEVERITY", "LEVEL", "REASON")
        print_table(header, chain.from_iterable(spool.drain_rows() for spool in spools.values()))
        for label, count in omitted_counts.items():
            print(f"... and {count:,} more that are {label}; --json lists them")
        print()
    flagged_counts = {
        severity: spool.row_count
        for severity, spool in spools.items()
        if spool.row_count and severity != _NO_SEVERITY
    }
    if flagged_counts:
        breakdown = ", ".join(f"{count:,} {severity}" for severity, count in flagged_counts.items())
        print(f"{sum(flagged_counts.values()):,} flagged: {breakdown}.")
    else:
        print("No incidents found.")
