"""docs/tutorial.md works as it is written, with tflaunch installed outside the checkout."""

import re
import shlex
import shutil
import site
import subprocess
import sys

import pytest

from lab import ROOT, thorough, until

PAGE = (ROOT / "docs/tutorial.md").read_text()
FILES = {"python": "train.py", "yaml": "cluster.yaml"}
ACTIVATE = ". .venv/bin/activate"


def steps(page):
    """Each file to save as (name, text), and each command as (command, the output that the page shows)."""
    for kind, body in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if kind in FILES:
            yield FILES[kind], body
        else:
            yield from (part.partition("\n")[::2] for part in re.split(r"(?m)^\$ ", body)[1:])


def source_of(kind, folder):
    if kind == "git":
        return f"git+file://{ROOT}"
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True, capture_output=True
    )
    return str(next(folder.glob("*.whl")))


def add_host(lab, hosts, folder):
    """`ssh node2` leads to a host that has no route out, so its pip is given a folder of wheels."""
    python, pins = lab.project / ".venv/bin/python", "print(*(f'{n}=={version(n)}' for n in ('tensorflow', 'keras')))"
    wanted = subprocess.check_output([python, "-c", f"from importlib.metadata import version; {pins}"], text=True)
    subprocess.run([python, "-m", "pip", "download", "-qd", folder / "wheels", *wanted.split()], check=True)
    (settings := hosts.disk("h1") / ".config/pip").mkdir(parents=True)
    (settings / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = {folder / 'wheels'}\n")
    hosts.ssh_config.write_text(hosts.ssh_config.read_text().replace("Host h1", "Host h1 node2"))
    (folder / "bin").mkdir()
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {hosts.ssh_config} "$@"\n')
    (folder / "bin/ssh").chmod(0o755)
    lab.env["PATH"] = f"{folder / 'bin'}:{lab.env['PATH']}"


def wait_for_training(lab, restarts):
    """Where the page says to give the run a few seconds."""

    def is_training():
        status = lab.status("long")
        return (
            (status["state"], status["restarts"]) == ("running", restarts)
            and status["step"] > (status["resumed_from"] or (1e9 if restarts else 0))
            and status["checkpoint_step"]
        )

    until(is_training)


def losses(output):
    return [float(loss) for loss in re.findall(r"(?m)^64/64 .* loss: ([\d.]+)", output)]


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("kind", "is_whole"), [("wheel", False), thorough("wheel", True), thorough("git", True)])
def test_the_tutorial(lab, request, tmp_path, kind, is_whole):
    """Unless it `is_whole`, the dependencies are borrowed and no host is added, which spares two TensorFlows."""
    lab.env.pop("PYTHONPATH", None)
    source, page = source_of(kind, tmp_path / "dist"), PAGE if is_whole else PAGE.partition("## Add a host")[0]
    restarts, trained = 0, []
    for command, shown in steps(page):
        if command in FILES.values():
            lab.write(command, shown)
            if command == "cluster.yaml":
                add_host(lab, request.getfixturevalue("hosts"), tmp_path)
            continue
        typed = command.replace("SOURCE", shlex.quote(source) + " --no-deps" * (not is_whole))
        if "PID" in command:
            typed, restarts = typed.replace("PID", str(lab.status("long")["workers"][1]["pid"])), 1
        elif command == "tflaunch status long":
            wait_for_training(lab, restarts)
        output = lab.run("-ec", typed if "-m venv" in command else f"{ACTIVATE}; {typed}", program="bash")
        print(f"$ {command}\n{output}", end="")
        if "SOURCE" in command and not is_whole:
            (next(lab.project.glob(".venv/lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
        if losses(shown):
            assert losses(output) == pytest.approx(losses(shown), abs=2e-4)
        trained += [losses(output)] * command.endswith("train.py") * bool(losses(output))
        for line in (line for line in shown.splitlines() if line.startswith("tflaunch: ") and "~" not in line):
            words = re.findall(r"[a-z]{4,}", line)
            assert re.search(".*".join(words), output), f"{command} does not print: {line}"
    assert len(trained) == 2 + is_whole and all(one == pytest.approx(trained[0], abs=2e-4) for one in trained)
    assert (lab.project / "model.keras").exists() and (lab.project / "long.keras").exists()
    assert str(ROOT) not in lab.run("-c", "import tflaunch; print(tflaunch)", program=lab.project / ".venv/bin/python")
