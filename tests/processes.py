"""Fresh processes for tests, without paying for the imports each time."""

import multiprocessing
import signal
import sys

import cloudpickle

_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_context = multiprocessing.get_context(_METHOD)
if _METHOD == "forkserver":
    _context.set_forkserver_preload(
        ["transformers.models.auto.tokenization_auto", "transformers.modeling_utils", "datasets", "execnb.shell"]
    )


def _call(work):
    import datasets

    datasets.disable_caching()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    multiprocessing.set_start_method(None, force=True)  # as in a user's program
    cloudpickle.loads(work)()


def start(work):
    """A running process that calls `work`, which may be a closure. It starts fresh, with caching off."""
    process = _context.Process(target=_call, args=(cloudpickle.dumps(work),))
    process.start()
    return process


def finish(process, timeout=600):
    """Its exit code. The timeout only keeps a hang from blocking the suite."""
    process.join(timeout)
    hung = process.is_alive()
    process.kill()
    assert not hung
    return process.exitcode
