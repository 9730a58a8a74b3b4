"""`stoker run` puts this folder first on PYTHONPATH, so that each Python that the script starts is routed too."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    # The environment's own module of this name, which this one hides.
    hidden = importlib.machinery.PathFinder.find_spec(__name__)
    if hidden is not None and hidden.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])
    # The script may start a Python of another environment.
    with contextlib.suppress(ImportError):
        import stoker

        stoker.install()


_start()
