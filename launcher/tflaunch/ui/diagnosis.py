"""What `doctor` prints."""

from tflaunch import text
from tflaunch.doctor.checks import Check
from tflaunch.ui.printer import Printer


def print_checks(checks: list[Check], works: bool) -> None:
    order = list(dict.fromkeys(check.host for check in checks))
    width = max(map(len, ["host", *order]))
    lines = [f"{'host':<{width}}  {'check':<10}  {'status':<7}  detail"]
    for check in sorted(checks, key=lambda check: order.index(check.host)):
        lines.append(f"{check.host:<{width}}  {check.check:<10}  {check.status:<7}  {check.detail}")
        if check.fix:
            lines.append(f"{'':<{width + 12}}  {'fix':<7}  {check.fix}")
    lines.append("A run would work." if works else "A run would not work.")
    Printer().write(text.printable("\n".join(lines)) + "\n")
