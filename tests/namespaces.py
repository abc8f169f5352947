"""Isolated network namespaces for tests and benchmarks. No packet can leave them."""

import contextlib
import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None)


def run_ip(command, prefix=()):
    """Run `run_ip` with the arguments in `command`, under the command `prefix` if one is given."""
    subprocess.run([*prefix, "ip", *command.split()], check=True)


def require_programs(*programs):
    """Skip the test unless all `programs` are installed."""
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@contextlib.contextmanager
def enter_network_namespace():
    """Move this thread, and the processes that it starts, into a new network namespace with no traffic."""
    require_programs("ip")
    with Path("/proc/thread-self/ns/net").open() as original_namespace:
        if _LIBC.unshare(_CLONE_NEWNET) != 0:
            pytest.skip("making a network namespace needs root")
        try:
            for setting in Path("/proc/sys/net/ipv6/conf").glob("default/disable_ipv6"):
                setting.write_text("1")
            run_ip("link set lo up")
            yield
        finally:
            assert _LIBC.setns(original_namespace.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def create_veth_pairs(*names):
    """Create a veth pair from each interface in `names` to `far0`, `far1`... in a second namespace.

    Yield the command prefix that runs a program in that namespace.
    """
    namespace_command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(namespace_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        peer_prefix = ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
        for index, name in enumerate(names):
            run_ip(f"link add {name} mtu 9000 type veth peer name far{index} mtu 9000 netns {process.pid}")
            run_ip(f"link set {name} up")
            run_ip(f"link set far{index} addrgenmode none", peer_prefix)
            run_ip(f"link set far{index} up", peer_prefix)
        yield peer_prefix
