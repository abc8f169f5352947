"""Definitions of constructed features: a count, a percentage or an average over recent connections."""

from typing import Annotated, Literal

from msgspec import Meta

from cisa.config import Section
from cisa.features.connections.services import parse_service_key

MAX_FEATURES = 256
MAX_SECONDS = 86_400

type Key = Literal["src_host", "dst_host", "service", "src_port"]
# Plain assignments, because `get_args` does not look through a `type` alias.
Flag = Literal["SF", "S0", "S1", "REJ", "OTH"]
AveragedField = Literal["src_bytes", "dst_bytes", "duration"]


class Definition(Section, frozen=True, omit_defaults=True):
    """An aggregate over a connection's neighbours. The field names are the keys of a feature file.

    The neighbours are the connections of the last `seconds` that have the `same` keys, including the
    connection itself. `share`, `flag` and `service` filter them.
    """

    operator: Literal["count", "percent", "average"]
    same: tuple[Key, ...]
    seconds: Annotated[float, Meta(ge=0.001, le=MAX_SECONDS)]
    share: tuple[Key, ...] = ()  # further keys that must be equal
    flag: tuple[Flag, ...] = ()
    service: tuple[str, ...] = ()
    of: AveragedField | None = None

    def __post_init__(self) -> None:
        if (self.operator == "average") != bool(self.of):
            raise ValueError(
                "an average needs `of`, and no other operator takes it; "
                f"got operator={self.operator!r}, of={self.of!r}"
            )
        if self.operator == "percent" and not (self.share or self.flag or self.service):
            raise ValueError("a percent needs `share`, `flag` or `service`, or it is always 100")
        for name in self.service:
            parse_service_key(name)  # validates the name

    @property
    def description(self) -> str:
        """The definition as an English noun phrase."""
        aggregate = f"{self.operator} {self.of}" if self.of else self.operator
        same_keys = f" with the same {' and '.join(self.same)}" if self.same else ""
        conditions = [f"the same {key}" for key in self.share]
        if self.flag:
            conditions.append(f"flag {' or '.join(self.flag)}")
        if self.service:
            conditions.append(f"service {' or '.join(self.service)}")
        filter_clause = f" that have {' and '.join(conditions)}" if conditions else ""
        return f"{aggregate} of connections{same_keys} in the last {self.seconds:g} s{filter_clause}"


type FeatureName = Annotated[str, Meta(pattern=r"\A[A-Za-z][A-Za-z0-9_]{0,99}\Z")]
type Definitions = Annotated[dict[FeatureName, Definition], Meta(max_length=MAX_FEATURES)]
