"""The configuration file: its keys, their defaults, and errors that name the key."""

import difflib
import ipaddress
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from msgspec import Meta, field

from cisa.addresses import Network
from cisa.errors import CisaError

MAX_CONFIG_BYTES = 1 << 20
MAX_BLOCK_MINUTES = 60 * 24 * 366
PRIVATE_NETWORKS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fe80::/10")


type SinkEvent = Literal["alert", "closed", "blocked"]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the file. Plugins and formats subclass it for their own options."""


def parse_networks(cidrs: tuple[str, ...]) -> list[Network]:
    return [ipaddress.ip_network(text, strict=False) for text in cidrs]


def parse_port_range(port: int | str) -> tuple[int, int, str | None]:
    """Return the first port, the last port and the protocol, if any, of `22`, `22/tcp` or `8000-8100/udp`."""
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?", str(port).lower())
    if not match or not int(match[1]) <= int(match[2] or match[1]) < 1 << 16:
        raise ValueError(f"ports: {str(port)[:100]!r} is not a port like 22, 22/tcp or 8000-8100/udp")
    return int(match[1]), int(match[2] or match[1]), match[3]


def _check_networks(key: str, cidrs: tuple[str, ...]) -> None:
    try:
        parse_networks(cidrs)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


class Input(Section, frozen=True):
    """One live input. Exactly one of the first five keys selects its type."""

    interface: str | None = None
    follow: str | None = None
    syslog: str | None = None
    netflow: str | None = None
    replay: str | None = None
    filter: str | None = None
    rate: Annotated[float, Meta(gt=0)] | None = None
    allow: tuple[str, ...] = ()
    timezone: str | None = None
    year: Annotated[int, Meta(ge=1970, le=9999)] | None = None

    def __post_init__(self) -> None:
        locations = (self.interface, self.follow, self.syslog, self.netflow, self.replay)
        if sum(location is not None for location in locations) != 1:
            raise ValueError("give exactly one of interface, follow, syslog, netflow and replay")
        _check_networks("allow", self.allow)
        if self.timezone:
            try:
                ZoneInfo(self.timezone)
            except ZoneInfoNotFoundError, ValueError, OSError:
                raise ValueError(f"timezone: {self.timezone!r} is not a name like Europe/Paris") from None


class Incidents(Section, frozen=True):
    quiet_minutes: Annotated[float, Meta(gt=0, le=1e6)] = 60
    retention_days: Annotated[float, Meta(gt=0, le=1e5)] = 90
    max_stored: Annotated[int, Meta(ge=100)] = 100_000
    max_eve_mb: Annotated[int, Meta(ge=1)] = 512
    eve_events: tuple[SinkEvent, ...] = ("alert",)


class History(Section, frozen=True):
    enabled: bool = True
    max_mb: Annotated[int, Meta(ge=16, le=1 << 20)] = 2048
    retention_days: Annotated[float, Meta(gt=0, le=1e5)] = 30


class Origin(Section, frozen=True):
    databases: tuple[str, ...] = ()  # MMDB files
    domestic: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for code in self.domestic:
            if not re.fullmatch("[A-Za-z]{2}", code):
                raise ValueError(f"domestic: {code!r} is not a country code like DE or US")
        if self.domestic and not self.databases:
            raise ValueError("domestic needs a file in databases")


class Suppress(Section, frozen=True):
    sources: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    reason: str = ""
    targets: tuple[str, ...] = ()
    ports: tuple[int | str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.sources or self.targets or self.ports or self.classes):
            raise ValueError("give at least one of sources, targets, ports and classes")
        _check_networks("sources", self.sources)
        _check_networks("targets", self.targets)
        for port in self.ports:
            parse_port_range(port)


class Sink(Section, frozen=True):
    """Where alerts go besides the EVE file. Exactly one of the first three keys selects its type."""

    syslog: str | None = None
    webhook: str | None = None
    apprise: str | None = None
    format: Literal["eve", "text", "alertmanager", "splunk_hec"] = "eve"
    events: Annotated[tuple[SinkEvent, ...], Meta(min_length=1)] | None = None
    name: Annotated[str, Meta(pattern=r"^[\w-]{1,40}$")] | None = None
    min_severity: Literal["low", "medium", "high"] = "low"
    give_up_hours: Annotated[float, Meta(gt=0, le=1e5)] = 24
    authorization_file: str | None = None
    secret_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if sum(address is not None for address in (self.syslog, self.webhook, self.apprise)) != 1:
            raise ValueError("give exactly one of syslog, webhook and apprise")
        if self.webhook is None and (self.authorization_file or self.secret_file or self.format != "eve"):
            raise ValueError("format, authorization_file and secret_file require webhook")
        uses_tls = (self.webhook or self.syslog or "").strip().lower().startswith(("https://", "tls://"))
        if not uses_tls and (self.ca_file or self.cert_file):
            raise ValueError("ca_file and cert_file require an https:// webhook or a tls:// syslog address")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file requires cert_file")

    def get_events(self) -> tuple[SinkEvent, ...]:
        """Return `events` or its default. A receiver of plain EVE records may take each one for an alert."""
        if self.events:
            return self.events
        if self.format == "alertmanager":
            return "alert", "closed"
        return ("alert",) if self.format == "eve" and self.apprise is None else ("alert", "closed", "blocked")


class Response(Section, frozen=True):
    enabled: bool = False
    dry_run: bool = False
    costs: str | None = None
    file: str | None = None
    nftables: bool = False
    allow: tuple[str, ...] = ()
    minutes: Annotated[float, Meta(gt=0, le=MAX_BLOCK_MINUTES)] = 60
    max_entries: Annotated[int, Meta(ge=1, le=100_000)] = 10_000
    per_minute: Annotated[int, Meta(ge=1, le=100_000)] = 60

    def __post_init__(self) -> None:
        _check_networks("allow", self.allow)

    @property
    def is_active(self) -> bool:
        """Whether blocks are decided. In a dry run they are listed, but not enforced."""
        return self.enabled or self.dry_run

    @property
    def is_enforcing(self) -> bool:
        return self.enabled and not self.dry_run


class Cluster(Section, frozen=True):
    """This process's role in a cluster. Without `bus`, it runs standalone."""

    bus: str | None = None
    role: Literal["sensor", "worker", "console"] | None = None
    name: Annotated[str, Meta(pattern=r"^[\w.,-]{1,64}\Z")] | None = None
    partitions: str | None = None
    shared: bool | None = None
    user: str | None = None
    password_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    buffer_mb: Annotated[float, Meta(ge=0.01, le=1 << 16)] = 64
    stream_mb: Annotated[int, Meta(ge=1, le=1 << 24)] | None = None

    def __post_init__(self) -> None:
        match = re.fullmatch(
            r"(nats|tls)://(\S*@)?([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?/?", self.bus or ""
        )
        if self.bus is not None and not (match and int(match[4] or 0) < 1 << 16):
            raise ValueError("bus: must look like nats://HOST, nats://HOST:PORT or tls://HOST")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file requires cert_file")


class Config(Section, frozen=True):
    home_networks: tuple[str, ...] = PRIVATE_NETWORKS
    window_hours: Annotated[float, Meta(ge=0.01, le=24 * 366)] = 24
    answer_seconds: Annotated[float, Meta(ge=0.01, le=600)] = 3
    memory_mb: Annotated[int, Meta(ge=384, le=1 << 18)] = 1024
    state_dir: str | None = None
    checkpoint_seconds: Annotated[float, Meta(ge=0.05, le=1e6)] = 60
    stall_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 10
    listen: str = "127.0.0.1:9470"
    token_file: str | None = None
    inputs: tuple[Input, ...] = ()
    incidents: Incidents = field(default_factory=Incidents)
    history: History = field(default_factory=History)
    origin: Origin = field(default_factory=Origin)
    suppress: tuple[Suppress, ...] = ()
    sinks: tuple[Sink, ...] = ()
    response: Response = field(default_factory=Response)
    cluster: Cluster = field(default_factory=Cluster)
    # Each algorithm and each declared format validates its own table with `convert_section`.
    algorithms: dict[str, dict[str, Any]] = field(default_factory=dict)
    formats: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_networks("home_networks", self.home_networks)


def _get_valid_keys(section: Any, path: list[str]) -> list[str]:
    """Return the valid keys of the table that `path` leads to."""
    info = msgspec.inspect.type_info(section)
    while not isinstance(info, msgspec.inspect.StructType):
        if isinstance(info, msgspec.inspect.UnionType):
            info = info.types[0]
        else:
            info = getattr(info, "item_type", None) or info.value_type  # type: ignore[attr-defined]
    if not path:
        return [entry.encode_name for entry in info.fields]
    nested_field = next(entry for entry in msgspec.structs.fields(info.cls) if entry.encode_name == path[0])
    return _get_valid_keys(nested_field.type, path[1:])


def convert_section[T](table: dict[str, Any], section: type[T], table_key: str = "") -> T:
    """Validate `table` and convert it to `section`. `table_key` is its dotted key, for error messages."""
    try:
        return msgspec.convert(table, section)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        path = path.rstrip("`")
        unknown_field = re.fullmatch(r"Object contains unknown field `(.*)`", reason)
        if unknown_field:
            keys = _get_valid_keys(section, re.findall(r"\.(\w+)", path))
            nearest = difflib.get_close_matches(unknown_field[1], keys, n=1, cutoff=0)
            reason = f"unknown key; the nearest valid one is `{nearest[0]}`" if nearest else "unknown key"
            path += f".{unknown_field[1]}"
        key = (table_key + path).lstrip(".")
        raise CisaError(f"{key}: {reason}" if key else reason) from None


def read_toml[T](path: Path, section: type[T]) -> T:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise CisaError("larger than 1 MiB")
        return convert_section(tomllib.loads(text), section)
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CisaError(f"{path}: not UTF-8, which TOML requires") from None
    except (tomllib.TOMLDecodeError, RecursionError, CisaError) as error:
        raise CisaError(f"{path}: {error}") from None


def load_config(path: Path | None) -> Config:
    return read_toml(path, Config) if path else Config()
