"""Options that `mine` and `train --auto` share."""

from itertools import product
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from cisa.errors import CisaError
from cisa.learning.mining.patterns import (
    DEFAULT_AXES_AND_REFERENCES,
    DEFAULT_WINDOWS_SECONDS,
    ESSENTIAL_ATTRIBUTES,
    Focus,
    SearchSettings,
)

MAX_FOCI = 64
MIN_WINDOW_SECONDS = 0.001
MAX_WINDOW_SECONDS = 86_400
_HELP_SECTION = "Mining"


def _validate_fraction(value: float) -> float:
    if not 0 < value <= 1:
        raise BadParameter(f"must be a fraction in (0, 1], such as 0.01 for 1%, got {value:g}")
    return value


def _validate_windows(values: list[float] | None) -> list[float] | None:
    for seconds in values or ():
        if not MIN_WINDOW_SECONDS <= seconds <= MAX_WINDOW_SECONDS:
            raise BadParameter(
                f"must be between {MIN_WINDOW_SECONDS} and {MAX_WINDOW_SECONDS} seconds, got {seconds:g}"
            )
    return values


Auto = Annotated[
    bool,
    Option(
        "--auto", help="Mine features, and keep those that lower the cost.", rich_help_panel=_HELP_SECTION
    ),
]
FeaturesFile = Annotated[
    Path | None,
    Option("--features", metavar="FILE", help="Constructed features.", rich_help_panel=_HELP_SECTION),
]
AttackName = Annotated[
    str | None,
    Option(
        "--attack",
        metavar="NAME",
        help="The class of an unlabelled sample.",
        show_default="attack",
        rich_help_panel=_HELP_SECTION,
    ),
]
BaselineData = Annotated[
    str | None,
    Option(
        "--baseline",
        metavar="NORMAL",
        help="Normal traffic: a file or a directory.",
        rich_help_panel=_HELP_SECTION,
    ),
]
Support = Annotated[
    float,
    Option(
        callback=_validate_fraction,
        help="Minimum fraction of records that match a pattern.",
        rich_help_panel=_HELP_SECTION,
    ),
]
Confidence = Annotated[
    float,
    Option(
        callback=_validate_fraction, help="Minimum confidence of a pattern.", rich_help_panel=_HELP_SECTION
    ),
]
Axes = Annotated[
    list[str] | None,
    Option(
        "--axis",
        metavar="ATTRIBUTES",
        help=f"Attributes in every itemset of an episode: "
        f"{', '.join(ESSENTIAL_ATTRIBUTES)}, or several joined by +.",
        rich_help_panel=_HELP_SECTION,
    ),
]
References = Annotated[
    list[str] | None,
    Option(
        "--reference",
        metavar="ATTRIBUTES",
        help="Attributes that are equal in all records of an episode: like --axis, or none.",
        rich_help_panel=_HELP_SECTION,
    ),
]
Windows = Annotated[
    list[float] | None,
    Option(
        "--window",
        metavar="SECONDS",
        callback=_validate_windows,
        help="Maximum duration of an episode.",
        show_default="2 and 60",
        rich_help_panel=_HELP_SECTION,
    ),
]
UseTaxonomy = Annotated[
    bool,
    Option(
        "--taxonomy",
        help="Choose the axes, references and windows by each class's attack type.",
        rich_help_panel=_HELP_SECTION,
    ),
]
ReportFile = Annotated[
    Path | None,
    Option("--html", metavar="OUT", help="Write a report of the mining.", rich_help_panel=_HELP_SECTION),
]


def _parse_attributes(text: str, option: str) -> tuple[str, ...]:
    """Parse the value of `option`, attribute names joined by "+" or ",", into their canonical order."""
    names = {name.strip() for name in text.lower().replace(",", "+").split("+")}
    if names == {"none"} and option == "--reference":
        return ()
    if not names <= set(ESSENTIAL_ATTRIBUTES):
        raise BadParameter(f"choose from {', '.join(ESSENTIAL_ATTRIBUTES)}; got {text!r}", param_hint=option)
    return tuple(name for name in ("src_host", "dst_host", "service", "src_port") if name in names)


def build_search(
    axes: Axes,
    references: References,
    windows: Windows,
    support: float,
    confidence: float,
    *,
    use_taxonomy: bool = False,
) -> SearchSettings:
    """Build the search over each combination of `axes`, `references` and `windows`.

    An omitted list takes its default values. If both `axes` and `references` are omitted, only the
    default pairs are searched.
    """
    if use_taxonomy and (axes or references or windows):
        raise BadParameter("--taxonomy cannot be combined with --axis, --reference or --window")
    pairs = list(DEFAULT_AXES_AND_REFERENCES)
    if axes or references:
        axis_values = [axis for axis, _ in pairs]
        reference_values = [reference for _, reference in pairs]
        if axes:
            axis_values = [_parse_attributes(text, "--axis") for text in axes]
        if references:
            reference_values = [_parse_attributes(text, "--reference") for text in references]
        pairs = list(product(axis_values, reference_values))
    foci = dict.fromkeys(
        Focus(axis, reference, seconds)
        for seconds in sorted(windows or DEFAULT_WINDOWS_SECONDS)
        for axis, reference in pairs
    )
    if len(foci) > MAX_FOCI:
        raise BadParameter(
            f"--axis, --reference and --window give {len(foci)} combinations, more than {MAX_FOCI}"
        )
    return SearchSettings(tuple(foci), support, confidence, use_taxonomy=use_taxonomy)


def validate_output_paths(outputs: dict[str, Path | None], *inputs: str | Path | None) -> None:
    """Check that each path in `outputs`, keyed by option, is in a directory and overwrites no other path.

    Call this before the computation, so that a mistyped path loses neither time nor data.
    """
    used_paths = {Path(name).resolve() for name in inputs if name}
    for option, path in outputs.items():
        if not path:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise CisaError(f"{path}: {option} must name a file in a directory that exists")
        if path.resolve() in used_paths:
            raise CisaError(f"{path}: {option} would overwrite an input or another output")
        used_paths.add(path.resolve())
