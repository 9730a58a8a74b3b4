"""An interpreter or a torch that stoker does not know gets one warning, and eager's results."""

import sysconfig

import pytest

PROGRAM = """
import copy, json, pickle, sys, warnings
import stoker

@stoker.compile
def double(x):
    return 2 * x

class Counter:
    @stoker.compile(fullgraph=True)
    def next_after(self, x):
        return x + 1

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [double(1), Counter().next_after(2), copy.deepcopy(double)(x=2), pickle.loads(pickle.dumps(double))(3)]
    stoker.warm(double, 1)
    stoker.reset()
    assert stoker.wait()
notices = [str(warning.message) for warning in caught if warning.category is stoker.StokerWarning]
has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
print(json.dumps({"results": results, "notices": notices, "has_gil": has_gil, **vars(stoker.stats())}))
"""

# A Python of another version looks for extensions with another suffix, and so finds none.
OTHER_PYTHON = """
import importlib.machinery, importlib.util, sys
folder = importlib.util.find_spec("stoker").submodule_search_locations[0]
sources = importlib.machinery.SourceFileLoader, [".py"]
sys.path_importer_cache[folder] = importlib.machinery.FileFinder(folder, sources)
import importlib.metadata, platform, sysconfig
sysconfig.get_config_vars()
sys.version_info = (3, 99, 0)
"""

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def assert_warned_and_eager(report, reason):
    assert report["results"] == [2, 3, 4, 6]
    assert [reason in notice for notice in report["notices"]] == [True], report["notices"]
    assert (report["calls_eager"], report["calls_compiled"], report["traces"]) == (4, 0, 0)


@pytest.mark.skipif(IS_FREE_THREADED, reason="the build is refused before its version")
def test_another_python(processes):
    assert_warned_and_eager(
        processes.run(OTHER_PYTHON + PROGRAM), "CPython 3.99, and stoker needs CPython 3.11 to 3.15"
    )


@pytest.mark.skipif(not IS_FREE_THREADED, reason="needs a free-threaded build")
def test_a_free_threaded_python_stays_so(processes):
    report = processes.run(PROGRAM)
    assert_warned_and_eager(report, "free-threaded")
    assert not report["has_gil"]


def test_another_torch(processes):
    report = processes.run("import torch\ntorch.__version__ = '2.10.1'\n" + PROGRAM)
    assert_warned_and_eager(report, "it is version 2.10.1, and stoker needs 2.11 to 2.16")
