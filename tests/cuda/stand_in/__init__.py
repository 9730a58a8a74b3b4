"""A made-up machine with two GPUs, on which the real torch and the real extension run.

torch keeps its own allocator, streams, events and graphs, over a stand-in for the CUDA runtime. Its operators compute
on the CPU (`operators.py`). stoker builds with the real NVRTC and calls a stand-in for the driver, which checks each
call and runs the kernel's source on the emulation.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = "STAND_IN_FOLDER"

HOST_FLAGS = (
    "-x c++ -std=c++17 -w -ffp-contract=off -fno-strict-aliasing -fPIC -fsanitize=alignment"
    " -fsanitize-undefined-trap-on-error"
)
BUILD_FOR_HOST = """#!/bin/sh
{{ cat "$1"; grep -o 'kernel_[0-9a-f]\\{{32\\}}_[0-9]*' "$1" | sed 's/.*/EXPORT(&)/'; }} |
LD_PRELOAD= {compiler} {flags} -shared -include '{header}' - -o "$1.$$" && mv "$1.$$" "$1.so"
"""


def is_active() -> bool:
    return FOLDER in os.environ


def build(folder: Path) -> dict[str, str]:
    """The environment in which a new process finds this machine."""
    toolkit = next(Path(root) / "cu13" for root in find_spec("nvidia").submodule_search_locations)
    compiler, library = os.environ.get("CXX", "c++"), folder / "libcuda.so.1"
    # The runtime's header wants one of the compiler's, for macros that mean nothing on the host.
    (folder / "crt").mkdir()
    macros = ("__device_builtin__", "__host__", "__device__", "__builtin_align__(n)", "__align__(n)")
    (folder / "crt/host_defines.h").write_text("".join(f"#define {macro}\n" for macro in macros))
    sources = [HERE / name for name in ("runtime.cpp", "driver.cpp", "emulation.cpp", "products.cpp")]
    headers = Path(find_spec("torch").origin).with_name("include")
    flags = ["-std=c++17", "-w", "-fPIC", "-shared", f"-I{folder}", f"-I{toolkit}/include", f"-I{headers}"]
    nvrtc = ["-Wl,--no-as-needed", toolkit / "lib/libnvrtc.so.13", f"-Wl,-rpath,{toolkit}/lib"]
    subprocess.run([compiler, *flags, *sources, *nvrtc, "-o", library], check=True)
    # A toolkit's stubs have these names, and must not be taken for the libraries that torch uses.
    subprocess.run([compiler, "-shared", "-x", "c++", os.devnull, "-o", folder / "libcuda.so"], check=True)
    (folder / "libnvrtc.so").symlink_to(folder / "libcuda.so")
    # Most of a kernel's build would be spent on this header.
    header = shutil.copy(HERE / "emulation.h", folder)
    subprocess.run([compiler, *HOST_FLAGS.split(), "-c", "-x", "c++-header", header, "-o", f"{header}.gch"], check=True)
    (folder / "build").write_text(BUILD_FOR_HOST.format(compiler=compiler, flags=HOST_FLAGS, header=header))
    (folder / "build").chmod(0o755)
    search = os.pathsep.join([str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    return {FOLDER: str(folder), "LD_PRELOAD": str(library), "LD_LIBRARY_PATH": search}


def take_log() -> list[dict[str, str]]:
    """The calls of note since the last time, each with its `kind` and its details."""
    take = ctypes.CDLL(None).stand_in_take_log
    take.restype = ctypes.c_char_p
    lines = (line.split() for line in take().decode().splitlines())
    return [{"kind": kind, **dict(detail.split("=") for detail in details)} for kind, *details in lines]


def attach() -> None:
    """Gives torch its operators, in a process that has been started on this machine."""
    if is_active():
        import_module("stand_in.operators")


def importable() -> dict[str, str]:
    """The environment in which a script can import this package."""
    return {"PYTHONPATH": os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])}
