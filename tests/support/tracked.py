"""What MLflow's SQLite store and W&B's offline folders hold, read without tflaunch and without ids or times."""

import json
import sqlite3
import struct
from collections import defaultdict
from contextlib import closing

# For a script. FAULTS holds words of the form KIND:ATTEMPT:RANK:POINT, which act where a worker calls `reach(POINT)`.
# A kill first waits for the checkpoint of the step in SAVED, if that is set.
FAULTS = """
import glob, os, random, signal, sys, time
FAULTS = [fault.split(":") for fault in os.environ.get("FAULTS", "").split()]

def reach(point):
    here = [os.environ.get("TFLAUNCH_ATTEMPT"), os.environ.get("TFLAUNCH_RANK"), point]
    for kind in (fault[0] for fault in FAULTS if all(mine in ("*", it) for mine, it in zip(fault[1:], here))):
        if kind == "raise":
            raise ValueError("a bug in the script")
        if kind == "quit":  # as for a wrong argument, after which no attempt follows
            sys.exit(2)
        if kind == "wait":  # for the request to stop, which the next step obeys
            from tflaunch.worker.core.runtime import run
            open("waiting", "w").close()
            while not run.reporter.vote:
                time.sleep(0.02)
        else:
            saved = os.environ["TFLAUNCH_RUN_DIR"] + "/checkpoints/step-*%s-fit-*"
            while "SAVED" in os.environ and not glob.glob(saved % os.environ["SAVED"]):
                time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGKILL)
"""


def private_trackers(lab, tmp_path):
    """No telemetry, no server, and nothing written outside the test's folder."""
    for key in [key for key in lab.env if key.startswith(("MLFLOW_", "WANDB_"))]:
        del lab.env[key]
    lab.env.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    lab.env.update({f"WANDB_{kind}_DIR": str(tmp_path / "wandb" / kind) for kind in ("CACHE", "CONFIG", "DATA")})


def mlflow_runs(folder):
    """In the order of their starts."""
    with closing(sqlite3.connect(f"file:{folder / 'mlflow.db'}?mode=ro", uri=True)) as store:

        def of(query, *values):
            return store.execute(query, values).fetchall()

        runs = of("select run_uuid, name, status from runs order by start_time")
        ids = [run[0] for run in runs]
        found = []
        for run, name, status in runs:
            metrics = defaultdict(list)
            for key, *point in of("select key, step, value from metrics where run_uuid = ? order by timestamp", run):
                metrics[key].append(tuple(point))
            parent = of("select value from tags where run_uuid = ? and key = 'mlflow.parentRunId'", run)
            models = of("select name, status from logged_models where source_run_id = ? order by name", run)
            artifacts = [path for path in folder.glob(f"mlruns/*/{run}/artifacts/**/*") if path.is_file()]
            found.append(
                {
                    "id": run,
                    "name": name,
                    "status": status,
                    "parent": ids.index(parent[0][0]) if parent else None,
                    "params": dict(of("select key, value from params where run_uuid = ?", run)),
                    "metrics": dict(metrics),
                    "models": models,
                    "versions": of("select name, version from model_versions where run_id = ?", run),
                    "artifacts": sorted(path.name for path in artifacts),
                }
            )
        return found


def _wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, parts = path.read_bytes(), b""
    for start in range(0, len(data), 2**15):
        block, at = data[start : start + 2**15], 0 if start else 7
        while at + 7 <= len(block):
            _, length, kind = struct.unpack_from("<IHB", block, at)
            parts, at = parts + block[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                yield Record.FromString(parts)
                parts = b""


def _items(items):
    named = {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}
    return {key: value for key, value in named.items() if key == "_step" or not key.startswith("_")}


def wandb_runs(folder):
    """One for each folder, in the order of their names."""
    found = []
    for path in folder.glob("wandb/*-run-*"):
        (file,) = path.glob("*.wandb*")
        run = {"rows": [], "config": {}, "summary": {}, "artifacts": set(), "exit": None}
        for record in _wandb_records(file):
            match record.WhichOneof("record_type"):
                case "run":
                    run.update(id=record.run.run_id, name=record.run.display_name)
                    run["config"].update(_items(record.run.config.update))
                case "history":
                    run["rows"].append(_items(record.history.item))
                case "config" | "summary" as kind:
                    run[kind].update(_items(getattr(record, kind).update))
                case "artifact":
                    run["artifacts"].add((record.artifact.type, *sorted(record.artifact.aliases)))
                case "exit":
                    run["exit"] = record.exit.exit_code
        files = [one.relative_to(path / "files") for one in path.glob("files/**/*") if one.is_file()]
        found.append({**run, "files": sorted(one.name for one in files if len(one.parts) == 1)})
    return sorted(found, key=lambda run: run["name"])


def assert_alike(ours, plain, where="runs"):
    """But for ids, and for the rounding of a sum over workers."""
    if isinstance(plain, dict):
        assert ours.keys() == plain.keys(), where
        for key in plain.keys() - {"id"}:
            assert_alike(ours[key], plain[key], f"{where}.{key}")
    elif isinstance(plain, list | tuple):
        assert len(ours) == len(plain), f"{where}: {ours} against {plain}"
        for index, pair in enumerate(zip(ours, plain, strict=True)):
            assert_alike(*pair, f"{where}[{index}]")
    elif isinstance(plain, float):
        assert abs(ours - plain) < 1e-5, f"{where}: {ours} against {plain}"
    else:
        assert ours == plain, where


def plain_run(lab, script, *args, **options):
    """The folder in which plain `python` has run the script."""
    (folder := lab.project.with_name("plain")).mkdir()
    lab.python(lab.project / script, *args, cwd=folder, **options)
    return folder


def printed(lab, word):
    """What follows a word on the lines that begin with it, for each rank of the last attempt."""
    last = max(lab.folder().glob("logs/attempt-*"), key=lambda path: int(path.name.partition("-")[2]))
    logs = [path.read_text().splitlines() for path in sorted(last.glob("rank-*.log"))]
    return [[line.removeprefix(word).strip() for line in lines if line.startswith(word)] for lines in logs]
