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
        _run(sys.argv[1:])
        sys.stdout.flush()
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


def _run(words: list[str]) -> None:
    names = [word for word in words[1:] if word != "--json"]
    # Scripts poll `status`, and typer's parser would take two thirds of its time.
    if words[:1] == ["status"] and len(names) <= 1 and not any(name.startswith("-") for name in names):
        from tflaunch.ui.status import show_status

        show_status(names[0] if names else None, as_json="--json" in words)
    else:
        from tflaunch.cli import app

        app()


if __name__ == "__main__":
    main()
