"""The interpreters that stoker compiles on. The build reads this file too, so it imports nothing of the package."""

from __future__ import annotations

import platform
import sys
import sysconfig

MINOR_VERSIONS = range(11, 16)


def refusal() -> str | None:
    """Why there is no extension for this interpreter, if so."""
    major, minor = sys.version_info[:2]
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return f"this Python {major}.{minor} is a free-threaded build, and stoker needs one with the GIL"
    if sys.implementation.name != "cpython" or major != 3 or minor not in MINOR_VERSIONS:
        found = f"{platform.python_implementation()} {major}.{minor}"
        return f"this is {found}, and stoker needs CPython 3.{MINOR_VERSIONS[0]} to 3.{MINOR_VERSIONS[-1]}"
    return None
