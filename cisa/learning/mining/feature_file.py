"""The feature file: TOML that mining appends to and the user edits."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import field

from cisa.config import Section, convert_section, read_toml
from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE
from cisa.features.connections.definitions import MAX_FEATURES, Definition, FeatureName
from cisa.learning.mining.construction import ConstructedFeature

FORMAT_VERSION = 1
FILE_HEADER = f"""\
# Constructed features, for `cisa train --features`. Edit them, or add your own.
# Set a status to "accepted" or "rejected" to overrule the search of `cisa train --auto`.
version = {FORMAT_VERSION}
"""
_LIST_KEYS = ("same", "share", "flag", "service")  # a single string is accepted for these


class FeatureEntry(Definition, frozen=True):
    """A feature definition with its review status."""

    status: Literal["proposed", "accepted", "rejected"] = "accepted"

    @property
    def definition(self) -> Definition:
        return Definition(*msgspec.structs.astuple(self)[:-1])


class _FeatureFile(Section, frozen=True):
    version: int = FORMAT_VERSION
    features: dict[str, dict[str, Any]] = field(default_factory=dict)


def _parse_entry(name: str, table: dict[str, Any]) -> FeatureEntry:
    try:
        msgspec.convert(name, FeatureName)
    except msgspec.ValidationError:
        raise CisaError(f"{name[:100]!r}: a name is a letter, then letters, digits and _") from None
    if name in CATALOGUE:
        raise CisaError(f"features.{name}: the catalogue has a feature of this name")
    table = {
        key: [value] if key in _LIST_KEYS and isinstance(value, str) else value
        for key, value in table.items()
    }
    return convert_section(table, FeatureEntry, f"features.{name}")


def _read_entries(path: Path) -> dict[str, FeatureEntry]:
    file = read_toml(path, _FeatureFile)
    try:
        if file.version != FORMAT_VERSION:
            raise CisaError(f"version must be {FORMAT_VERSION} for this release of CISA, got {file.version}")
        if len(file.features) > MAX_FEATURES:
            raise CisaError(f"{len(file.features)} features exceed the limit of {MAX_FEATURES}")
        return {name: _parse_entry(name, table) for name, table in file.features.items()}
    except CisaError as error:
        raise CisaError(f"{path}: {error}") from None


def read_features(path: Path) -> dict[str, FeatureEntry]:
    """Return the entries of the feature file at `path`, which must have at least one."""
    if not (entries := _read_entries(path)):
        raise CisaError(f"{path}: the file defines no feature")
    return entries


def get_active_definitions(entries: Mapping[str, FeatureEntry]) -> dict[str, Definition]:
    """Return the definitions of the `entries` whose status is not "rejected"."""
    return {name: entry.definition for name, entry in entries.items() if entry.status != "rejected"}


def filter_new_features(
    features: Mapping[str, ConstructedFeature], entries: Mapping[str, FeatureEntry]
) -> dict[str, ConstructedFeature]:
    """Return the `features` of which neither the name nor the definition is in `entries`."""
    existing_definitions = {entry.definition for entry in entries.values()}
    return {
        name: feature
        for name, feature in features.items()
        if name not in entries and feature.definition not in existing_definitions
    }


def append_features(path: Path, features: Mapping[str, ConstructedFeature]) -> int:
    """Append the new `features` to the file, preserving its edits and comments. Return their count."""
    entries = _read_entries(path) if path.is_file() else {}
    new_features = filter_new_features(features, entries)
    if len(entries) + len(new_features) > MAX_FEATURES:
        raise CisaError(
            f"{path}: {len(entries)} existing and {len(new_features)} new features exceed the limit of "
            f"{MAX_FEATURES}; start a new file"
        )
    lines = []
    for name, (definition, pattern) in new_features.items():
        lines += ["", f"# The {definition.description}.", f"# From {pattern}", f"[features.{name}]"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in msgspec.to_builtins(definition).items()]
        lines.append('status = "proposed"')
    try:
        with path.open("a", encoding="utf-8") as file:
            header = "" if path.stat().st_size else FILE_HEADER
            file.write(header + "".join(f"{line}\n" for line in lines))
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror}") from None
    return len(new_features)
