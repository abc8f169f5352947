"""The `cisa run` command."""

from enum import StrEnum
from itertools import chain
from typing import Annotated, Any

from msgspec.structs import asdict, replace
from typer import BadParameter, Option

from cisa.cli.options import ConfigFile, Timezone, Year
from cisa.errors import CisaError
lazy from cisa.cluster.nats.layout import PartitionAssignment
lazy from cisa.cluster.roles import run_role
lazy from cisa.config import Cluster, Config, Input, convert_section, load_config
lazy from cisa.daemon.process import run_process
lazy from cisa.daemon.service import Service

Repeatable = list[str] | None  # not a `type` alias, which typer does not resolve


class Role(StrEnum):
    sensor = "sensor"
    worker = "worker"
    console = "console"


def run_daemon(
    config_file: ConfigFile = None,
    interface: Annotated[Repeatable, Option(metavar="NAME", help="Capture from a network interface.")] = None,
    capture_filter: Annotated[
        str | None, Option("--filter", metavar="BPF", help="A capture filter for --interface.")
    ] = None,
    follow: Annotated[Repeatable, Option(metavar="FILE", help="Follow a log; - is standard input.")] = None,
    syslog: Annotated[Repeatable, Option(metavar="ADDR", help="Receive syslog over UDP and TCP.")] = None,
    netflow: Annotated[Repeatable, Option(metavar="ADDR", help="Receive NetFlow and IPFIX.")] = None,
    allow: Annotated[
        Repeatable, Option(metavar="NETWORK", help="Accept --syslog and --netflow only from these senders.")
    ] = None,
    replay: Annotated[Repeatable, Option(metavar="FILE", help="Replay a capture or a log.")] = None,
    rate: Annotated[float | None, Option(metavar="N", min=0.001, help="Replay N records a second.")] = None,
    state_dir: Annotated[str | None, Option(metavar="DIR", help="For state, incidents and eve.json.")] = None,
    listen: Annotated[str | None, Option(metavar="ADDR", show_default="127.0.0.1:9470")] = None,
    bus: Annotated[
        str | None, Option(metavar="URL", help="Join a cluster: nats://HOST or tls://HOST.")
    ] = None,
    role: Annotated[Role | None, Option(help="This process's role in the cluster.")] = None,
    partitions: Annotated[
        str | None,
        Option(metavar="LIST", help="A worker's partitions of the sources, or none.", show_default="0-15"),
    ] = None,
    shared: Annotated[
        bool | None,
        Option(
            help="Whether this worker runs the algorithms that span all sources.",
            show_default="with partition 0",
        ),
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="This process's name in the cluster.")
    ] = None,
    timezone: Timezone = None,
    year: Year = None,
) -> None:
    """Run the daemon until a signal. Inputs given here are added to those of the configuration."""
    if rate and not replay:
        raise BadParameter("--rate requires --replay")
    if capture_filter and not interface:
        raise BadParameter("--filter requires --interface")
    if allow and not (syslog or netflow):
        raise BadParameter("--allow requires --syslog or --netflow")

    senders = tuple(allow or ())
    try:
        inputs = (
            *(Input(interface=device, filter=capture_filter) for device in interface or ()),
            *(Input(follow=path, timezone=timezone, year=year) for path in follow or ()),
            *(Input(syslog=address, allow=senders, timezone=timezone, year=year) for address in syslog or ()),
            *(Input(netflow=address, allow=senders) for address in netflow or ()),
            *(Input(replay=path, rate=rate, timezone=timezone, year=year) for path in replay or ()),
        )
    except ValueError as error:
        raise BadParameter(str(error)) from None

    cluster_flags = {
        "bus": bus,
        "role": role.value if role else None,
        "partitions": partitions,
        "shared": shared,
        "name": name,
    }
    cluster_overrides = {key: value for key, value in cluster_flags.items() if value is not None}

    def load_merged_config() -> Config:
        return _apply_flags(load_config(config_file), inputs, cluster_overrides, state_dir, listen)

    # `config_file` may be a pipe, so start-up reads it only once. Each reload reads it again.
    initial_config = load_merged_config()
    get_next_config = chain([initial_config], iter(load_merged_config, None)).__next__
    if initial_config.cluster.role:
        run_role(initial_config.cluster.role, get_next_config)
    else:
        run_process(lambda: Service(get_next_config))


def _apply_flags(
    config: Config,
    inputs: tuple[Input, ...],
    cluster_overrides: dict[str, Any],
    state_dir: str | None,
    listen: str | None,
) -> Config:
    """Return `config` with `inputs` appended and the other flags overriding its keys."""
    cluster = _merge_cluster_config(config.cluster, cluster_overrides)
    if cluster.role in ("worker", "console"):
        if inputs:
            raise BadParameter(f"inputs go to a sensor, not to --role {cluster.role}")
        config = replace(config, inputs=())  # ignored, so that all roles can share one file
    elif not config.inputs and not inputs:
        raise BadParameter("an input is required: --interface, --follow, --syslog, --netflow or --replay")
    if cluster.role in ("sensor", "worker") and config.listen == Config().listen:
        config = replace(config, listen="")  # the default port is reserved for the console
    return replace(
        config,
        inputs=config.inputs + inputs,
        cluster=cluster,
        state_dir=state_dir or config.state_dir,
        listen=listen or config.listen,
    )


def _merge_cluster_config(configured: Cluster, overrides: dict[str, Any]) -> Cluster:
    """Apply `overrides` to the `[cluster]` table and validate the result."""
    try:
        cluster = convert_section(asdict(configured) | overrides, Cluster)
    except CisaError as error:
        raise BadParameter(str(error)) from None
    if (cluster.bus is None) != (cluster.role is None):
        missing_flag = "--bus" if cluster.bus is None else "--role"
        raise BadParameter(f"--bus and --role go together, but {missing_flag} is missing")
    if "name" in overrides and not cluster.role:
        raise BadParameter("--name requires --bus")
    if cluster.role == "worker":
        try:
            PartitionAssignment.from_options(cluster.partitions, cluster.shared)
        except ValueError as error:
            raise BadParameter(str(error), param_hint="--partitions") from None
    elif "partitions" in overrides or "shared" in overrides:
        raise BadParameter("--partitions and --shared require --role worker")
    return cluster
