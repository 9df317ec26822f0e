"""A run that waits to be told to end, and checkpoints to put in its folders."""

from tflaunch.store import checkpoints, ownership

WAITS = """
    import os, time
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


def start(lab, *options, **settings):
    lab.run("up", "--detach", *options, lab.write("job.py", WAITS), **settings)


def save(folder, step):
    with checkpoints.Draft(folder) as draft:
        draft.commit(checkpoints.Position(step, 0, False, 0), {"arrays": draft.add([b"a"]), "files": {}})


def steps(folder):
    return [position.step for position in checkpoints.scan(folder)]


def owner(token, home="a"):
    return ownership.Owner(f"job-{token}", f"/{home}/runs/job", "machine")
