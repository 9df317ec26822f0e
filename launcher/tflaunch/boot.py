"""`python boot.py MODULE [ARGS]...` runs a module of tflaunch under an interpreter that does not have it installed.

Only this package is added. Its neighbours in site-packages must not shadow the user's own.
"""

import importlib
import importlib.util
import os
import sys


def main() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("tflaunch needs Python 3.10 or later, and " + sys.executable + " is " + sys.version.split()[0])
    spec = importlib.util.spec_from_file_location("tflaunch", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules["tflaunch"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tflaunch"])
    importlib.import_module(sys.argv.pop(1)).main()


if __name__ == "__main__":
    main()
