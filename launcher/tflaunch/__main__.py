"""The entry point. It looks at the system before it imports anything that only POSIX has."""

import os
import sys

from tflaunch import text
from tflaunch.errors import UsageError


def main() -> None:
    if sys.platform == "win32":
        print(
            "tflaunch does not run on native Windows. Install WSL (`wsl --install`) and run it there.", file=sys.stderr
        )
        sys.exit(2)
    try:
        from tflaunch.cli import app

        try:
            app()
        except SystemExit as done:
            if done.code:
                raise
            print(end="", flush=True)  # now, or Python would report a closed pipe on its way out
    except UsageError as error:
        print(f"tflaunch: {text.printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"tflaunch: {text.printable(str(error))}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
