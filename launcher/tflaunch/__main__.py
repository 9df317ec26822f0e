"""The entry point. It looks at the system before it imports anything that only POSIX has."""

import sys


def main() -> None:
    if sys.platform == "win32":
        print(
            "tflaunch does not run on native Windows. Install WSL (`wsl --install`) and run it there.", file=sys.stderr
        )
        sys.exit(2)
    from tflaunch import cli

    cli.main()


if __name__ == "__main__":
    main()
