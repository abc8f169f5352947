"""Country and ASN lookup in the user's MMDB files. It makes no network requests."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NotRequired, TypedDict

import msgspec
from msgspec import Struct
from msgspec.structs import astuple
lazy import maxminddb

from cisa import config
from cisa.bus.messages import Finding
from cisa.errors import CisaError

MAX_SAMPLED_MEMBERS = 16
MAX_FIELD_LENGTH = 200

# Dotted field paths in order of preference. MaxMind and DB-IP nest fields; IPinfo and ip-location-db do not.
_COUNTRY_PATHS = ("country.iso_code", "country_code", "country", "registered_country.iso_code")
_ASN_PATHS = ("autonomous_system_number", "traits.autonomous_system_number", "asn")
_OWNER_PATHS = (
    "autonomous_system_organization",
    "traits.autonomous_system_organization",
    "as_name",
    "organization",
    "isp",
    "name",
)


class GeoInfo(Struct, frozen=True, omit_defaults=True):
    """The location and network owner of an address. The field names are stored in the incident database."""

    country: str | None = None  # ISO 3166 code
    asn: int | None = None
    owner: str | None = None
    modifier: str | None = None  # "foreign" or "domestic"


class RenderedGeoInfo(TypedDict, total=False):
    """The `origin` object of a verdict."""

    country: str
    asn: int
    owner: str


class _GeoFields(TypedDict):
    """The keys of a verdict that this module reads and writes."""

    source: str
    modifiers: list[str]
    origin: NotRequired[RenderedGeoInfo]


def add_geo_info[V: _GeoFields](verdict: V, geo_info: GeoInfo | None) -> V:
    """Return `verdict` with `geo_info` as its `origin` and in its `modifiers`. `verdict` is not mutated."""
    if geo_info is None:
        return verdict
    origin = msgspec.to_builtins(geo_info)
    result = verdict.copy()
    if geo_info.modifier:
        result["modifiers"] = [*verdict["modifiers"], origin.pop("modifier")]
    result["origin"] = origin
    return result


class GeoIpResolver:
    """A lookup over the databases of the `[origin]` table."""

    def __init__(self, options: config.Origin) -> None:
        self._readers = [_open_database(path) for path in options.databases]
        self._domestic_countries = {code.upper() for code in options.domestic}

    def resolve_subject(self, subject: str) -> GeoInfo | None:
        """Look up an address, or the first address of a prefix. Return None if there is no data."""
        if not self._readers:
            return None
        address = subject.partition("/")[0]
        records = []
        for reader in self._readers:
            with suppress(ValueError, RuntimeError):  # IPv6 in an IPv4 database, or a corrupt record
                records.append(reader.get(address))
        if not any(records):
            return None
        country = _find_field(records, _COUNTRY_PATHS)
        modifier = None
        if country:
            country = country.upper()
            if self._domestic_countries:
                modifier = "domestic" if country in self._domestic_countries else "foreign"
        asn_digits = (_find_field(records, _ASN_PATHS) or "").removeprefix("AS")
        asn = int(asn_digits) if asn_digits.isdecimal() else None
        geo_info = GeoInfo(country, asn, _find_field(records, _OWNER_PATHS), modifier)
        return geo_info if geo_info != GeoInfo() else None

    def resolve_finding(self, finding: Finding) -> GeoInfo | None:
        """Look up the attacker in `finding`. For a group, return the fields that sampled members share.

        Return None for a target, because its subject is the victim.
        """
        if finding.kind == "target" or not self._readers:
            return None
        addresses = finding.members or (finding.subject,)
        stride = 1 + len(addresses) // MAX_SAMPLED_MEMBERS
        rows = [astuple(self.resolve_subject(address) or GeoInfo()) for address in addresses[::stride]]
        common_values = [column[0] if len(set(column)) == 1 else None for column in zip(*rows, strict=True)]
        geo_info = GeoInfo(*common_values)
        return geo_info if geo_info != GeoInfo() else None

    def annotate_verdict[V: _GeoFields](self, verdict: V) -> V:
        return add_geo_info(verdict, self.resolve_subject(verdict["source"]))


def _open_database(path: str) -> maxminddb.Reader:
    """Memory-map a private copy of `path`. Overwriting a mapped file in an update would crash the process."""
    try:
        with Path(path).open("rb") as original, NamedTemporaryFile() as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            return maxminddb.open_database(copy.name)
    except OSError as error:
        raise CisaError(f"origin.databases: {path}: {error.strerror}") from None
    except maxminddb.InvalidDatabaseError, ValueError:
        raise CisaError(
            f"origin.databases: {path}: not an MMDB file; extract it if it is compressed"
        ) from None


def _find_field(records: list[Any], field_paths: Iterable[str]) -> str | None:
    """Return the value at the first of `field_paths` that is a non-empty string or integer in a record."""
    for field_path in field_paths:
        for record in records:
            value = record
            for key in field_path.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if value and isinstance(value, str | int):
                return str(value)[:MAX_FIELD_LENGTH]
    return None
