"""The requests that the daemon sends to the builder's child process, and the running of that process."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from cisa.builder.workspace import Draft, ModelRecord
from cisa.errors import CisaError

CHILD_MODULE = "cisa.builder.child"
_THREAD_VARIABLES = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LOWEST_PRIORITY = 19


class Job(Struct, frozen=True, tag=True, kw_only=True):
    state_directory: str
    answer_seconds: float
    costs_file: str | None


class MiningJob(Job, frozen=True, kw_only=True):
    since: int | None
    until: int | None


class TrainingJob(Job, frozen=True, kw_only=True):
    draft: Draft
    model_id: int
    output_file: str
    running_file: str | None
    running_name: str | None


class JobResult(Struct, frozen=True):
    """Exactly one field is set."""

    draft: Draft | None = None
    model: ModelRecord | None = None
    error: str | None = None


def _lower_priority(process_id: int) -> None:
    """Let the process use only idle CPU time, and make it the first that the kernel kills for memory."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process_id, _LOWEST_PRIORITY)
    with suppress(OSError, AttributeError):  # only Linux has these
        Path(f"/proc/{process_id}/oom_score_adj").write_text("1000")
        os.sched_setscheduler(process_id, os.SCHED_IDLE, os.sched_param(0))


class JobProcess:
    """A child process that runs one job. It exits when its standard input closes, as when the daemon ends."""

    def __init__(self) -> None:
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, "1")
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", CHILD_MODULE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
            )
        except OSError as error:
            raise CisaError(f"cannot start the builder's process: {error.strerror}") from None
        _lower_priority(self.process.pid)

    def run_job(self, job: Job) -> JobResult:
        """Send `job`, and block until its result arrives or the process ends."""
        process = self.process
        assert process.stdin and process.stdout
        output = b""
        with suppress(BrokenPipeError), process:
            process.stdin.write(msgspec.json.encode(job) + b"\n")
            process.stdin.flush()
            output = process.stdout.read()
        try:
            return msgspec.json.decode(output, type=JobResult)
        except msgspec.DecodeError:
            return JobResult(error=f"the builder's process ended with status {process.returncode}")
