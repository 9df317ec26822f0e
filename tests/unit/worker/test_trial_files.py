"""What a trial of `verify` may destroy."""

import os
import shutil

from tflaunch.worker.patches import harmless


def test_another_worker_may_clear_a_folder_while_it_is_looked_through(tmp_path, monkeypatch):
    kept, cleared = tmp_path / "cache/kept/file", tmp_path / "cache/cleared"
    kept.parent.mkdir(parents=True)
    kept.touch()
    cleared.mkdir()
    scandir = os.scandir

    def clear_first(folder):
        if str(folder) == str(cleared):
            shutil.move(cleared, tmp_path / "elsewhere")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", clear_first)
    assert kept.stat().st_ctime in list(harmless._change_times(tmp_path / "cache"))
    assert not cleared.exists()
