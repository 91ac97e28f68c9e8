"""Fresh processes for tests, without paying for the imports each time."""

import gc
import multiprocessing
import signal
import sys

import cloudpickle

_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
# Nothing of the library itself, so that a process can show what a user's first import does.
_PRELOADED = """
    datasets execnb.shell fastcore.test nbdev.showdoc matplotlib.pyplot matplotlib_inline.backend_inline scipy.stats
    sklearn.metrics transformers.models.auto.tokenization_auto transformers.models.bert.modeling_bert
    transformers.trainer
"""
context = multiprocessing.get_context(_METHOD)
if _METHOD == "forkserver":
    context.set_forkserver_preload(_PRELOADED.split())


def _call(work):
    import datasets

    gc.freeze()  # a collection would copy every page that is shared with the server
    gc.set_threshold(50_000)
    datasets.disable_caching()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    multiprocessing.set_start_method(None, force=True)  # as in a user's program
    cloudpickle.loads(work)()


def start(work):
    """A running process that calls `work`, which may be a closure. It starts fresh, with caching off."""
    process = context.Process(target=_call, args=(cloudpickle.dumps(work),))
    process.start()
    return process


def finish(process, timeout=600):
    """Its exit code. The timeout only keeps a hang from blocking the suite."""
    process.join(timeout)
    hung = process.is_alive()
    process.kill()
    assert not hung
    return process.exitcode
