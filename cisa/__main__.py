"""The entry point of the `cisa` command."""

import gc
import logging
import os
import signal
import sys

from cisa.errors import CisaError
from cisa.runtime import configure_runtime

# Lazy, so that `main` configures OpenBLAS and the garbage collector before the commands are imported.
lazy from cisa.cli.app import app


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # A reload that is requested during start-up stays pending until the daemon can handle it.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle OpenBLAS threads spin and delay start-up
    gc.set_threshold(100_000)  # imports allocate many objects but no garbage
    configure_runtime()
    logging.basicConfig(format="cisa: %(message)s")
    logging.getLogger("cisa").setLevel(logging.INFO)

    exit_code = 0
    try:
        try:
            app(prog_name="cisa")
        except SystemExit as exit_request:
            exit_code = int(exit_request.code or 0)
        sys.stdout.flush()
    except CisaError as error:
        logging.error("%s", error)
        exit_code = 1
    except BrokenPipeError:
        exit_code = 1
    except OSError as error:
        logging.error("%s", error)
        exit_code = 1
    # A normal exit would join stalled threads, and unloading numba takes longer than a small run.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
