"""An agent behind the system's OpenSSH client, so that the user's config, agent and jump hosts all apply."""

import functools
import hashlib
import importlib.util
import io
import re
import shlex
import zipfile
from dataclasses import replace
from pathlib import Path

from tflaunch.config.hosts import split_target
from tflaunch.config.run import HostConfig, Remote
from tflaunch.transports.link import Loss, Route

_PACKAGE = Path(__file__).parents[1]
_TRAVELS = ("agent", "worker", "store", "config", "wire")  # with the modules beside them
_LIBRARIES = ("ifaddr", "pynvml")  # pure Python, for the agent
_VERSIONED = [f"python3.{minor}" for minor in range(10, 16)]  # where `python3` is older, as on RHEL 9
# ssh takes the first value of an option, so these two lists go before and after the user's.
_FIXED = ("BatchMode=yes", "RequestTTY=no", "RemoteCommand=none", "ControlMaster=no")
_DEFAULTS = ("ConnectTimeout=8", "ClearAllForwardings=yes", "ForwardX11=no")

# By what ssh printed: the cause with its fix, the check that failed, and whether trying again can help.
_CAUSES = {
    "IDENTIFICATION HAS CHANGED": Loss(
        "its host key has changed. If you know why, remove the old one with `ssh-keygen -R {known}` and log in once by hand",
        "host key",
        passing=False,
    ),
    "Host key verification failed": Loss(
        "its host key is not known. Run `{login}` once by hand and confirm the key", "host key", passing=False
    ),
    r"Permission denied \(|Too many authentication": Loss(
        "it refused your key. Run `ssh-copy-id` for it, or `ssh-add` if the key has a passphrase", passing=False
    ),
    "Could not resolve hostname": Loss("its name is not known. Check the spelling in the spec and in your ssh config"),
    "Connection refused": Loss("nothing accepts ssh there. Check the port, and that sshd runs"),
    "timed out|No route to host|Network is unreachable": Loss(
        "it does not answer. Check that it is up, and that `{login}` works"
    ),
    "Bad configuration option|Can't open user config|bad configuration options": Loss(
        "ssh refused its settings: {said}. Check `ssh:` in the spec", passing=False
    ),
    "tflaunch-no-python": Loss(
        "it has no Python 3.10 or later as {python}. Install one, or give its path as `python` in the spec",
        "python",
        passing=False,
    ),
    "tflaunch-workdir": Loss(
        "{said}. Set `workdir` in the spec to a folder that you can write to", "disk", passing=False
    ),
}


@functools.cache
def library() -> tuple[str, bytes]:
    """The part of tflaunch that runs on hosts, with the libraries that it needs, as a version and a zip file."""
    ours = {path.relative_to(_PACKAGE.parent): path for path in _PACKAGE.rglob("*.py")}
    files = {name: path for name, path in ours.items() if path.parent == _PACKAGE or name.parts[1] in _TRAVELS}
    for spec in filter(None, map(importlib.util.find_spec, _LIBRARIES)):
        origin = Path(str(spec.origin))
        top, paths = (
            (origin.parent, origin.parent.rglob("*.py")) if spec.submodule_search_locations else (origin, [origin])
        )
        files |= {path.relative_to(top.parent): path for path in paths}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(str(name)), path.read_bytes(), zipfile.ZIP_DEFLATED)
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
        f"for python in {python} python3 python {' '.join(_VERSIONED)}; do "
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
    for pattern, loss in _CAUSES.items():
        if said := next((line for line in lines if re.search(pattern, line)), None):
            return replace(loss, reason=loss.reason.format(**facts, said=said.removeprefix("tflaunch-workdir: ")))
    if code is not None and 0 <= code < 255:
        return Loss(f"its agent ended with status {code}" + (f" ({lines[-1]})" if lines else ""))
    return Loss("its ssh connection broke" + (f" ({lines[-1].rstrip('.')})" if lines else ""))
