"""The options of `cisa train` and `cisa evaluate` for anomaly models."""

from typing import Annotated

from typer import BadParameter, Option

_HELP_SECTION = "Anomaly models"


def _validate_rate(rate: float | None) -> float | None:
    if rate is not None and not 0 < rate <= 0.5:
        raise BadParameter(f"must be above 0 and at most 0.5, such as 0.01 for 1%; got {rate:g}")
    return rate


# These are plain assignments, because typer ignores the option in a `type` alias.
AnomalyOption = Annotated[
    str | None,
    Option(
        metavar="KIND",
        help="Learn from normal data only: patterns, packets, services, network or sequences.",
        rich_help_panel=_HELP_SECTION,
    ),
]
FalseAlarmsOption = Annotated[
    float | None,
    Option(
        metavar="RATE",
        callback=_validate_rate,
        help="The fraction of normal records that may raise an alarm.",
        show_default="0.001; for traces 0.01",
        rich_help_panel=_HELP_SECTION,
    ),
]
KnownAttacksOption = Annotated[
    list[str] | None,
    Option(
        metavar="DATA",
        help="Additional data of attacks, labelled by file or directory name.",
        rich_help_panel=_HELP_SECTION,
    ),
]
