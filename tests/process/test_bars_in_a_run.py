"""Nested progress bars of a real run, on a terminal and in a pipe."""

import re

from lab import until
from terminals import Terminal

SCRIPT = """
    import os, time
    from tqdm import tqdm
    print("before\\x1b]0;title\\x07")
    for epoch in tqdm(range(3), desc="epochs"):
        for batch in tqdm(range(20), desc="batches", leave=False, mininterval=0, miniters=1):
            while (epoch, batch) == (1, 10) and not os.path.exists("go"):
                time.sleep(0.05)
        tqdm.write(f"epoch {epoch} is done")
    print("after")
"""
LEFT = ["before", "epoch 0 is done", "epoch 1 is done", "epoch 2 is done", "epochs: 100%", "after"]


def of_the_script(lines):
    return [line.partition("|")[0] for line in lines[1 : lines.index("after") + 1] if not line.startswith("tflaunch")]


def test_a_terminal_shows_them_in_place(light):
    def showing_bars(*command):
        terminal = Terminal(light, *command)
        until(lambda: re.search(r"\n> epochs: .*\n> batches: .* 10/20 .*\Z", "\n".join(terminal.screen)))
        assert "\x1b]" not in terminal.written
        return terminal

    viewer = showing_bars("up", "-n", 2, light.write("script.py", SCRIPT))
    follower = showing_bars("logs", "--rank", 1, "--follow")
    light.write("go", "")
    assert of_the_script(viewer.finish()) == of_the_script(follower.finish()) == LEFT
    assert of_the_script(Terminal(light, "logs").finish()) == LEFT


def test_a_pipe_gets_the_lines_that_are_left(light):
    light.write("go", "")
    assert of_the_script(light.run("up", "-n", 2, light.write("script.py", SCRIPT)).splitlines()) == LEFT
