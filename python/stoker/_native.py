"""Python imports this only where it finds no extension of the same name that was built for it."""

import sys

from stoker._interpreter import refusal

if refusal() is None:
    raise ImportError("stoker's extension was not built for this Python. Install stoker again, or run `make build`.")

from stoker import _eager

sys.modules[__name__] = _eager
