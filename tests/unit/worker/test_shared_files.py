"""Several workers, or several attempts, on one disk."""

from pathlib import Path

from tflaunch.worker.checkpoint import appended_logs


def test_a_log_goes_back_to_its_checkpoint_and_keeps_the_rows_of_others(tmp_path, worker):
    path = str(tmp_path / "log.csv")
    with open(path, "a", buffering=1) as file:
        log = appended_logs.NotingFile(file, path, 0)
        log.write("saved\n")
        rows, saved = appended_logs.written()[path], Path(path).read_bytes()
        log.write("lost\n")
        file.write("foreign\n")
    worker(attempt=1)
    appended_logs.adopt(path, rows)
    appended_logs.restore(path, saved)
    assert Path(path).read_text() == "saved\nforeign\n"
