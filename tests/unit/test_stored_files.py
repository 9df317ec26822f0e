"""A run's own files when they are damaged, and paths that are none."""

import json
import os

import pytest

from command_line import call
from tflaunch.config.run import HostConfig, RunConfig
from tflaunch.errors import DamagedFile
from tflaunch.runs import following
from tflaunch.store import stored
from tflaunch.store.paths import RunPaths


@pytest.mark.parametrize(
    "junk", [None, b"", b"\0" * 99, b"\xff\n", b"[1]\n", b"null\n", b'{"a": 1}\n', b"[" * 10**5 + b"\n"], ids=range(8)
)
def test_any_junk_in_a_runs_files_is_damage(tmp_path, junk):
    paths = RunPaths(tmp_path)
    paths.create()
    for path, read in ((paths.config, stored.config), (paths.env, stored.env), (paths.journal, following.summarize)):
        if junk is not None:
            path.write_bytes(junk)
        with pytest.raises(DamagedFile, match=path.name):
            read(paths)


@pytest.mark.parametrize("change", [{"workers": "two"}, {"hosts": []}, {"args": [1]}, {"training": {"seed": None}}])
def test_a_setting_of_the_wrong_kind_is_damage(tmp_path, change):
    paths = RunPaths(tmp_path)
    paths.create()
    config = RunConfig("a.py", ["\udcff"], "/", [HostConfig("localhost", "python")], hang_timeout=3, ports=(1, 2))
    paths.config.write_bytes(config.to_json())
    assert stored.config(paths).args == ["\udcff"]
    paths.config.write_text(json.dumps(json.loads(config.to_json()) | change))
    with pytest.raises(DamagedFile):
        stored.config(paths)


def test_a_url_is_no_folder(light):
    script, url = light.write("job.py", ""), "s3://user:password@bucket/x"
    light.write("url.yaml", f"checkpoint:\n  keep: 2\n  dir: {url}\nworkdir: gs://b\ninclude: [hdfs:/a]")
    refused = call(light, "up", "-c", "url.yaml", script, code=2).splitlines()
    assert [line.split("url.yaml:")[1][0] for line in refused] == ["3", "4", "5"]
    refused += [
        call(light, "worker", "--checkpoint-dir", url, script, code=2),
        call(light, "sweep", "-n", 1, "-o", url, script, code=2),
        call(light, "report", "-o", url, code=2),
        call(light, "init", url, code=2),
        call(light, "up", script, env={"TFLAUNCH_HOME": url}, code=2),
    ]
    assert all("is a URL" in output and "password" not in output for output in refused)
    assert sorted(os.listdir(light.project)) == ["job.py", "url.yaml"]
