"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from typer import Argument, BadParameter, Option


def _validate_timezone(name: str | None) -> str | None:
    try:
        return name and ZoneInfo(name).key
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise BadParameter(f"{name!r} is not a time zone name like Europe/Paris or UTC") from None


Files = Annotated[
    list[str],
    Argument(metavar="FILE...", help="Captures, logs, flow records or directories; - is standard input."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON Lines.")]
ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML configuration.")]
Timezone = Annotated[
    str | None,
    Option(
        help="Time zone of timestamps that have none.",
        show_default="this host's",
        callback=_validate_timezone,
    ),
]
Year = Annotated[int | None, Option(min=1970, max=9999, help="Year of the first line, for logs without one.")]

Data = Annotated[str, Argument(metavar="DATA", help="KDD records, a CSV table of features, or any traffic.")]
LabelledData = Annotated[
    list[str],
    Argument(
        metavar="DATA...", help="Files or directories of KDD records, CSV tables of features, or traffic."
    ),
]
LabelColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="The column or JSON key that has the label.", show_default="label"),
]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file made by `cisa train`.")]
CostsFile = Annotated[Path | None, Option("--costs", metavar="FILE", help="A TOML file of costs.")]
LabelsFile = Annotated[
    Path | None, Option("--labels", metavar="FILE", help="For traffic: a CSV of labels by address and time.")
]
