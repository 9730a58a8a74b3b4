"""The `stoker` command. All but `stoker run` is done in Rust."""

import signal
import sys

from stoker import _native


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        from stoker import _run

        _run.main(arguments[1:])
        return
    # Python would hold Ctrl-C back until the native code returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command(arguments))


if __name__ == "__main__":
    main()
