"""An agent behind the system's OpenSSH client, so that the user's config, agent and jump hosts all apply."""

from __future__ import annotations

import functools
import hashlib
import io
import re
import shlex
import zipfile
from pathlib import Path

from tflaunch.config.config import HostConfig, Remote
from tflaunch.config.hosts import split_target
from tflaunch.transports.link import Loss, Route

_PACKAGE = Path(__file__).parents[1]
_TRAVELS = ("agent", "worker", "store", "config", "wire")  # with the modules beside them
# ssh takes the first value of an option, so these two lists go before and after the user's.
_FIXED = ("BatchMode=yes", "RequestTTY=no", "RemoteCommand=none", "ControlMaster=no")
_DEFAULTS = ("ConnectTimeout=8", "ClearAllForwardings=yes", "ForwardX11=no")

# What ssh printed, the check that failed, whether trying again can help, and the cause with its fix.
_CAUSES = [
    (
        "IDENTIFICATION HAS CHANGED",
        "host key",
        False,
        "its host key has changed. If you know why, remove the old one with `ssh-keygen -R {known}` and log in once by hand",
    ),
    (
        "Host key verification failed",
        "host key",
        False,
        "its host key is not known. Run `{login}` once by hand and confirm the key",
    ),
    (
        r"Permission denied \(|Too many authentication",
        "login",
        False,
        "it refused your key. Run `ssh-copy-id` for it, or `ssh-add` if the key has a passphrase",
    ),
    (
        "Could not resolve hostname",
        "login",
        True,
        "its name is not known. Check the spelling in the spec and in your ssh config",
    ),
    ("Connection refused", "login", True, "nothing accepts ssh there. Check the port, and that sshd runs"),
    (
        "timed out|No route to host|Network is unreachable",
        "login",
        True,
        "it does not answer. Check that it is up, and that `{login}` works",
    ),
    (
        "Bad configuration option|Can't open user config|bad configuration options",
        "login",
        False,
        "ssh refused its settings: {said}. Check `ssh:` in the spec",
    ),
    (
        "tflaunch-no-python",
        "python",
        False,
        "it has no Python 3.10 or later as {python}. Install one, or give its path as `python` in the spec",
    ),
    ("tflaunch-workdir", "disk", False, "{said}. Set `workdir` in the spec to a folder that you can write to"),
]


@functools.cache
def library() -> tuple[str, bytes]:
    """The part of tflaunch that runs on hosts, as a version and a zip file."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(_PACKAGE.rglob("*.py")):
            if path.parent == _PACKAGE or path.relative_to(_PACKAGE).parts[0] in _TRAVELS:
                archive.writestr(
                    zipfile.ZipInfo(str(path.relative_to(_PACKAGE.parent))), path.read_bytes(), zipfile.ZIP_DEFLATED
                )
    return hashlib.sha256(buffer.getvalue()).hexdigest()[:16], buffer.getvalue()


def _login(host: HostConfig, remote: Remote) -> list[str]:
    user, hostname, port = split_target(host.name)
    config = ["-F", remote.ssh_config] if remote.ssh_config else []
    return [*config, *(["-l", user] if user else []), *(["-p", str(port)] if port else []), "--", hostname]


def route(host: HostConfig, remote: Remote) -> Route:
    options = [*_FIXED, *(f"{key}={value}" for key, value in remote.ssh_options.items()), *_DEFAULTS]
    # The login shell may be tcsh or fish, so it is given one word, and sh reads the rest from its input.
    command = ["ssh", *(word for option in options for word in ("-o", option)), *_login(host, remote), "sh"]
    version, archive = library()
    python = '"$HOME"' + shlex.quote(host.python[1:]) if host.python.startswith("~/") else shlex.quote(host.python)
    start = shlex.join([(_PACKAGE / "transports/stage0.py").read_text(), remote.workdir, version, str(len(archive))])
    # The workers' own Python may not exist until `setup` has run, and the agent can do with any.
    script = (
        f"for python in {python} python3 python; do "
        "if \"$python\" -c 'import sys; sys.exit(sys.version_info < (3, 10))' </dev/null >/dev/null 2>&1; "
        f'then exec "$python" -I -c {start}; fi; done; echo tflaunch-no-python >&2; exit 127\n'
    )
    return Route(command, functools.partial(_explain, host, remote), script.encode(), archive)


def _explain(host: HostConfig, remote: Remote, errors: str, code: int | None) -> Loss:
    _, hostname, port = split_target(host.name)
    lines = [line.strip() for line in errors.splitlines() if line.strip()]
    facts = {
        "login": shlex.join(["ssh", *(word for word in _login(host, remote) if word != "--")]),
        "known": shlex.quote(f"[{hostname}]:{port}" if port else hostname),
        "python": host.python,
    }
    for pattern, check, passing, cause in _CAUSES:
        if said := next((line for line in lines if re.search(pattern, line)), None):
            return Loss(cause.format(**facts, said=said.removeprefix("tflaunch-workdir: ")), check, passing)
    if code is not None and 0 <= code < 255:
        return Loss(f"its agent ended with status {code}" + (f" ({lines[-1]})" if lines else ""))
    return Loss("its ssh connection broke" + (f" ({lines[-1].rstrip('.')})" if lines else ""))
