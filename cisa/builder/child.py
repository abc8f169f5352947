"""The main program of the builder's child process: one JSON job in, one JSON result out."""

import os
import signal
import sys
from threading import Thread

import msgspec

from cisa.builder.jobs import JobResult, MiningJob, TrainingJob
from cisa.builder.steps import mine_features, train_candidate
from cisa.compiled.parallel import exit_with_parent
from cisa.errors import CisaError


def run_job(job: MiningJob | TrainingJob) -> JobResult:
    try:
        if isinstance(job, MiningJob):
            return JobResult(draft=mine_features(job))
        return JobResult(model=train_candidate(job))
    except (CisaError, OSError) as error:
        return JobResult(error=str(error))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C at the daemon's terminal needs no traceback
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=MiningJob | TrainingJob)
    Thread(target=exit_with_parent, daemon=True).start()
    sys.stdout.buffer.write(msgspec.json.encode(run_job(job)))
    sys.stdout.flush()
    os._exit(0)  # unloading numba is slow


if __name__ == "__main__":
    main()
