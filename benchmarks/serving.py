"""The process of one contender, which answers the harness until the connection closes."""

import statistics
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

_WARM_UP_CALLS = 2
_POLL_SECONDS, _MAX_POLLS = 0.01, 100


def _turn(run: Callable[[], object], seconds: float) -> float:
    """Make calls for at least this long, and return their median time in milliseconds."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _wait_until_idle() -> None:
    """Wait for this process's threads to stop spinning, as they would slow the next turn down."""
    for _ in range(_MAX_POLLS):
        start = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - start < _POLL_SECONDS / 10:
            return


def serve(connection: Connection) -> None:
    """Answer each request with an error message or a result."""
    while True:
        request, argument = connection.recv()
        try:
            if request == "setup":
                run = argument()
                for _ in range(_WARM_UP_CALLS):
                    result = run()
            else:
                result = _turn(run, argument) if request == "turn" else argument()
        except Exception as error:
            traceback.print_exc()
            connection.send((" ".join(f"{type(error).__name__}: {error}".split())[:200], None))
        else:
            _wait_until_idle()
            connection.send((None, result))


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        serve(Connection(int(sys.argv[1])))
