"""`setup: auto` from end to end: a real sshd host with a bare Python, and the real TensorFlow."""

import json
import os
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest

from lab import largest_gap, until


@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_two_workers_train_in_what_was_built_and_survive_a_kill(lab, hosts, tmp_path):
    # The hosts have no route out, so the wheels are fetched for them.
    pins = [f"{name}=={version(name)}" for name in ("tensorflow", "keras")]
    subprocess.run([sys.executable, "-m", "pip", "download", "-qd", tmp_path / "wheels", *pins, "tqdm"], check=True)
    hosts.crash("h1")
    hosts.start("h1", shutil.which("tcsh") or "/bin/sh")
    spec = hosts.spec("h1", setup="auto", env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "wheels")})
    del spec["python"]
    lab.write("cluster.yaml", json.dumps(spec))
    lab.write("requirements.txt", "tqdm\n")
    script = lab.script(
        """
        import sys, tqdm
        def hold(epoch, logs):
            if epoch == 2 and os.environ.get("TFLAUNCH_ATTEMPT") == "0":
                print("holding in", sys.prefix)
                time.sleep(999)
        keras.utils.set_random_seed(1)
        model = net()
        model.fit(X, Y, epochs=5, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=hold)])
        save(model.get_weights())
        """
    )
    watcher = lab.start("up", "-n", 2, "--checkpoint-every", "epoch", script)
    log = lab.folder() / "logs/attempt-0/rank-1.log"
    until(lambda: (log.exists() and "holding in" in log.read_text()) or watcher.poll() is not None, 900)
    assert watcher.poll() is None, lab.finish(watcher)
    assert "/environments/" in log.read_text()
    until(lambda: lab.events("checkpoint"))
    os.kill(lab.status()["workers"][1]["pid"], signal.SIGKILL)
    assert lab.finish(watcher).count("building an environment") == 1
    status = lab.status()
    assert (status["restarts"], len(status["workers"])) == (1, 2) and status["resumed_from"] > 0
    lab.python(script)
    assert largest_gap(lab.folder() / "outputs/result-0.npz", lab.project / "result-alone.npz") < 1e-5
    output = lab.run("doctor")
    assert "building" not in output and f"TensorFlow {version('tensorflow')}, Keras {version('keras')}" in output
    lab.run("clean", "--all")
    assert not list(hosts.disk("h1").glob("tflaunch/projects/*"))
