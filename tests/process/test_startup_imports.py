"""Scripts poll `status`, so it and `--help` leave the slow imports alone."""

import re

import pytest


@pytest.mark.parametrize("words", [["--help"], ["status"]], ids=" ".join)
def test_a_quick_command_imports_little(lab, words):
    lab.home.joinpath("runs/a").mkdir(parents=True)
    header = '{"type":"run","time":1,"format":1,"name":"a","script":"a.py","seed":1,"raw":false}\n'
    lab.home.joinpath("runs/a/events.jsonl").write_text(header)
    modules = set(re.findall(r"(?m)\| +(\S+)$", lab.python("-X", "importtime", "-m", "tflaunch", *words)))
    assert "typer" in modules
    assert not {"rich.live", "rich.progress", "tensorflow", "numpy", "yaml", "tflaunch.config.model"} & modules
