"""The `cisa blocks` commands."""

import ipaddress
import sys
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from cisa.cli.client import DaemonAddress, TokenFile, fetch_json, iter_pages
from cisa.cli.options import AsJson, ConfigFile
from cisa.cli.printing import print_json_lines, print_table
lazy from cisa.incidents.verdicts import RenderedBlock

Source = Annotated[str, Argument(help="An address or an IPv6 /64.")]
IsDryRun = Annotated[
    bool, Option("--dry-run", help="Check that the daemon would accept it, and change nothing.")
]

_MODE_NOTICES = {
    "off": "Blocking is off: set enabled or dry_run under [response].",
    "dry_run": "Dry run: these blocks are not enforced.",
}

blocks_app = Typer(help="List, add and lift a running daemon's blocks.", no_args_is_help=True)


@blocks_app.command("list")
def list_blocks(
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """List the blocked sources, newest first."""
    response = fetch_json("/api/response", config_file, listen, token_file)
    for notice in filter(None, (_MODE_NOTICES.get(response["mode"]), response["warning"])):
        print(notice, file=sys.stderr)
    blocks = list(iter_pages("/api/blocks?", sys.maxsize, config_file, listen, token_file))
    if as_json:
        print_json_lines(blocks)
    elif blocks:
        rows = (
            (block["source"], block["until"][:19], block["incident"] or "", block["reason"] or "automatic")
            for block in blocks
        )
        print_table(("SOURCE", "UNTIL (UTC)", "INCIDENT", "REASON"), rows)
    else:
        print("No source is blocked.")


@blocks_app.command("add")
def add_block(
    source: Source,
    reason: Annotated[str, Option(help="Why, for the list and the audit trail.")] = "Added with cisa blocks",
    minutes: Annotated[
        float | None, Option(help="How long it lasts.", show_default="response.minutes")
    ] = None,
    incident_id: Annotated[
        str, Option("--incident", metavar="ID", help="The incident that it answers.")
    ] = "",
    dry_run: IsDryRun = False,
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Block a source."""
    body = {
        "source": _normalize_source(source),
        "reason": reason,
        "minutes": minutes,
        "incident": incident_id,
    }
    block = fetch_json(f"/api/blocks?dry_run={dry_run}", config_file, listen, token_file, "POST", body)
    if as_json:
        print_json_lines([block])
    else:
        print(format_block(block))


@blocks_app.command("remove")
def remove_block(
    source: Source,
    dry_run: IsDryRun = False,
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Lift a block. The source is not blocked automatically again for response.minutes."""
    path = f"/api/blocks/{_normalize_source(source)}?dry_run={dry_run}"
    block = fetch_json(path, config_file, listen, token_file, "DELETE")
    if as_json:
        print_json_lines([block])
    else:
        print(f"{'Would lift' if dry_run else 'Lifted'} the block on {block['source']}")


def format_block(block: RenderedBlock) -> str:
    verb = "Would block" if block["dry_run"] else "Blocked"
    cause = block["reason"] or f"automatically, for incident {block['incident']}"
    return f"{verb} {block['source']} until {block['until'][:19]} UTC: {cause}"


def _normalize_source(source: str) -> str:
    try:
        if "%" in source:
            raise ValueError("a zone id cannot be blocked")
        return str(ipaddress.ip_network(source.strip(), strict=False))
    except ValueError:
        raise BadParameter(f"{source!r} is not an IP address or an IPv6 /64") from None
