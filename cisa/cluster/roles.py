"""The entry point of the cluster roles."""

from collections.abc import Callable
from importlib.util import find_spec
from pkgutil import resolve_name

from cisa.config import Config
from cisa.daemon.process import run_process
from cisa.errors import CisaError

ROLE_FACTORIES = {
    "sensor": "sensor.process:Sensor",
    "worker": "worker.process:Worker",
    "console": "console.process:create_console",
}


def run_role(role: str, load_config: Callable[[], Config]) -> None:
    """Run the process for `role` until it stops. Raise its first `CisaError` without the enclosing groups."""
    if find_spec("nats") is None:
        raise CisaError("--bus needs nats-py: pip install '.[nats]'")
    try:
        run_process(lambda: resolve_name(f"{__package__}.{ROLE_FACTORIES[role]}")(load_config))
    except* CisaError as errors:
        cause: BaseException = errors
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise cause from None
