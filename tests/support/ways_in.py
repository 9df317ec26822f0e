"""Writing code as a notebook, a package or a function."""

import json
import textwrap

from lab import SCRIPTS


def notebook(lab, *cells, name="book.ipynb", **metadata):
    """With prose and an empty cell first, which do not count."""
    prose = {"cell_type": "markdown", "metadata": {}, "source": "# Title"}
    sources = ["", *(textwrap.dedent(cell) for cell in cells)]
    code = [
        {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None, "source": one.splitlines(True)}
        for one in sources
    ]
    document = {"cells": [prose, *code], "metadata": metadata, "nbformat": 4, "nbformat_minor": 0}
    return lab.write(name, json.dumps(document))


def trainer_as(way, lab, *faults):
    """What to give Python to run `trainer.py` in that way on two workers."""
    source, up = (SCRIPTS / "trainer.py").read_text(), ["-m", "tflaunch", "up", "-n", 2]
    if way == "module":
        lab.write("pkg/__init__.py", "")
        lab.write("pkg/sizes.py", "UNITS = 12")
        lab.write("pkg/train.py", "from .sizes import UNITS\n" + source.replace("Dense(12", "Dense(UNITS"))
        return [*up, "-m", "pkg.train", *faults]
    if way == "notebook":
        head, fit, rest = source.partition("history = model.fit")
        first = "%matplotlib inline\n!echo once >> marks.txt"
        plot = "import matplotlib.pyplot as plt\nplt.plot(history.history['loss']);"
        return [*up, notebook(lab, first, *head.split("\n\n\n"), f"%%time\n{fit}{rest}", plot), *faults]
    driver = f"""\
import tflaunch

def train(*given):
{textwrap.indent(source.replace("sys.argv[1:]", "given"), "    ")}
    return model

model = tflaunch.launch(train, args={faults!r}, workers=2).result()
print("returned after", int(model.optimizer.iterations), "steps")
"""
    return [lab.write("driver.py", driver)]
