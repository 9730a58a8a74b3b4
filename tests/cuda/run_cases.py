"""`tests/conformance/run_on_gpu.py`, for a process that may be on the stand-in."""

import sys
from pathlib import Path

import stand_in

# First, since each folder has a `run.py`.
sys.path.insert(0, str(Path(__file__).parents[1] / "conformance"))

if __name__ == "__main__":
    from run_on_gpu import main

    stand_in.attach()
    sys.exit(main())
