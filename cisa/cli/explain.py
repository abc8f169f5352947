"""The `cisa explain` command."""

import ipaddress
from typing import Annotated

from typer import Argument, BadParameter

from cisa.cli.blocks import format_block
from cisa.cli.client import DaemonAddress, TokenFile, fetch_json
from cisa.cli.options import AsJson, ConfigFile
from cisa.cli.printing import format_class, print_json_lines, print_table
lazy from cisa.incidents.verdicts import Verdict


def explain_source(
    address: Annotated[str, Argument(help="An address, or the prefix that a verdict names.")],
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    listen: DaemonAddress = None,
    token_file: TokenFile = None,
) -> None:
    """Show a running daemon's verdict on one source, with its reasons."""
    try:
        subject = ipaddress.ip_network(address.strip(), strict=False)
    except ValueError:
        raise BadParameter(f"{address!r} is not an IP address or prefix") from None
    verdict = fetch_json(f"/api/sources/{subject}", config_file, listen, token_file)
    if as_json:
        print_json_lines([verdict])
    else:
        _print_verdict(verdict)


def _print_verdict(verdict: Verdict) -> None:
    print(f"{verdict['source']}: {format_class(verdict)}, at level {verdict['level']} of 4")
    print(verdict["reason"])
    print(f"Seen from {verdict['first_seen']} to {verdict['last_seen']}")
    if "incident" in verdict:
        group_text = f", of its group {verdict['group']}" if "group" in verdict else ""
        print(f"Incident {verdict['incident']}, severity {verdict['severity']}{group_text}")
    for block in verdict.get("blocks", ()):
        print(format_block(block))
    print()
    rows = (
        (opinion["algorithm"], format_class(opinion), f"{opinion['confidence']:.0%}", opinion["reason"])
        for opinion in verdict["opinions"]
    )
    print_table(("ALGORITHM", "CLASS", "CONFIDENCE", "REASON"), rows)
    print()
    print_table(("FEATURE", "VALUE"), verdict["features"].items())
