"""A notebook's code, as Python. It needs the `notebook` extra."""

import difflib
import json
import warnings
from collections.abc import Callable

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

_TRANSFORMER = TransformerManager()


def code_cells(data: bytes) -> list[str]:
    """Those that are not empty, which Jupyter numbers from 1 when it runs them all. A ValueError says what is wrong."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # `reads` would also hold it to the schema, which Colab's and Kaggle's files often break.
            notebook = nbformat.convert(nbformat.reader.reads(json.dumps(json.loads(data))), 4)
        language = notebook.metadata.get("kernelspec", {}).get("language", "python").lower()
        cells = [cell.source for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    except Exception as error:
        raise ValueError(f"it is damaged, or is no Jupyter notebook ({str(error).partition(chr(10))[0]})") from None
    if not language.startswith(("python", "ipython")):
        raise ValueError(f"its language is {language}, and not Python")
    if not cells:
        raise ValueError("it has no code")
    return [cell.replace("\r\n", "\n") for cell in cells]


def as_script(data: bytes) -> str:
    """All of its code in one piece, to be read and not run."""
    return "\n".join(map(as_python, code_cells(data)))


def cell_name(notebook: str, number: int) -> str:
    """It stands where a file's name would, in tracebacks, stacks and messages."""
    return f"{notebook}, cell {number}"


def as_python(cell: str, transform: Callable[[str], str] = _TRANSFORMER.transform_cell) -> str:
    """With calls in place of IPython's own syntax, and each line where it was. IPython drops and joins some."""
    before, lines = cell.rstrip().split("\n"), []
    leading = next((number for number, line in enumerate(before) if line.strip()), 0)
    after = [""] * leading + transform(cell).rstrip().split("\n")
    for _, _, end, start_after, end_after in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        lines += after[start_after:end_after]
        lines += [""] * (end - len(lines))
    return "\n".join(lines) + "\n"
