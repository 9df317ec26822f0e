"""Keys of the spec in the commands that build on `up`'s settings."""

import json
import socket

from command_line import call
from reports import report
from tflaunch.runs.flags import Flags
from tflaunch.tune import planning


def test_a_search_passes_over_what_holds_for_a_group(lab, monkeypatch):
    monkeypatch.chdir(lab.project)
    lab.write("cluster.yaml", "{raw: true, input: own, guard: false, local_batchnorm: true, seed: 4, cores: 1}")
    config = planning.request(Flags(lab.write("a.py", "")))[0]
    training = config.training
    assert (config.raw, training.input, training.guard, training.sync_batchnorm) == (False, "slice", True, True)
    assert (training.seed, config.cores) == (4, 1)


def test_a_sweep_does_not_go_on_under_another_seed_or_other_cores(light):
    command = ["sweep", "--name", "grid", "--env-grid", "A=1", light.write("a.py", "")]
    light.write("cluster.yaml", "{raw: true, seed: 1, cores: 1}")
    light.run(*command)
    light.write("cluster.yaml", "{raw: true, seed: 2, cores: 2}")
    assert "since it began: the seed, the setting cores." in call(light, *command, code=2)


def test_a_worker_takes_the_specs_seed(light):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}"]}
    light.env["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})
    for seed in (1, 2):
        light.write("cluster.yaml", f"seed: {seed}")
        output = light.run("worker", light.write("a.py", "import os; print('seed', os.environ['PYTHONHASHSEED'])"))
        assert f"seed {seed}" in output.splitlines()


def test_a_dry_run_says_what_would_be_built(lab):
    lab.write("cluster.yaml", "hosts: node1\nsetup: auto")
    lab.write("requirements.txt", "pandas")
    assert ", requirements.txt, and CUDA if it has a GPU." in call(lab, "up", "--dry-run", lab.write("a.py", ""))


def test_the_report_lists_a_file_that_was_written_outside_training(light):
    light.run("up", "-n", 2, light.write("a.py", "with open('scores.json', 'w') as file: file.write('{}')"))
    assert report(light).table("files") == [[str(light.project / "scores.json"), "2 B"]]
