"""The messages that docs/troubleshooting.md quotes are still those of the source."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def texts(source):
    """The string literals and the fixed parts of f-strings, without docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def quotes(page):
    return re.findall(r"(?m)^> (.+)", page)


def outdated(page, sources):
    """The quotes that no one file has all the parts of. In a quote, "…" stands for what varies."""
    files = ["\0".join(texts(source)) for source in sources]
    return [
        quote
        for quote in quotes(page)
        if not any(all(part.strip() in file for part in quote.split("…")) for file in files)
    ]


def test_every_quoted_message_is_in_the_source():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    assert quotes(page)
    assert outdated(page, [path.read_text() for path in ROOT.glob("launcher/**/*.py")]) == []


def test_a_message_that_has_changed_is_found():
    source = '"""it is gone"""\n# it is late\nfail(f"rank {rank} has " "no data")'
    wrong = ["rank … has no rows", "it is gone", "it is late"]
    assert outdated("".join(f"> {quote}\n>\n" for quote in ["rank … has no data", *wrong]), [source]) == wrong
