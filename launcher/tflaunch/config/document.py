"""YAML text to dicts, lists and strings, with the line of each key.

Every scalar stays text, and the model decides what it means. That is why `no`, `010` and `4:00:00` survive.
No message here quotes the file's values, since any of them may be a secret under `env`.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import yaml

from tflaunch.config.values import quoted

MAX_DEPTH = 20
MAX_VALUES = 20_000
MAX_CHARACTERS = 4_000_000

Location = tuple[str | int, ...]

_STANDARD_TAGS = {
    None,
    *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "map", "seq")),
}
_SPECIAL_SPACE = re.compile(r"^[ -]*(?:\w+: *)?([\xa0\u2000-\u200b\u202f\u3000])", re.MULTILINE)
_QUOTE_IT = "If a value starts with a symbol, put it in single quotes."


class DocumentError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Blank(str):
    """A scalar that YAML reads as null. It keeps its spelling, as `~` may be a path and `null` a variable's value."""


def quoted_key(key: str) -> str:
    """A key for a message. What follows `=` is a value that was written the shell's way."""
    name, equals, _ = key.partition("=")
    return quoted(f"{name}=..." if equals else name)


def parse(text: str) -> tuple[Any, Callable[[Location], int]]:
    """The values, and a function that gives the line of a place among them."""
    # YAML takes such a space for a letter, which would silently become part of a key or a value.
    if pasted := _SPECIAL_SPACE.search(text):
        space = f"a non-breaking or other special space (U+{ord(pasted[1]):04X})"
        raise DocumentError(text.count("\n", 0, pasted.end()) + 1, f"this line has {space}. Retype it as a plain one.")
    try:
        roots = [node for node in yaml.compose_all(text, _Loader) if not isinstance(node.value, Blank)]
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise DocumentError(line, f"the control character U+{error.character:04X} is not allowed. Remove it.") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    if roots[1:]:
        raise DocumentError(_line(roots[1]), 'a second document starts here. Remove the "---" above it.')
    if not roots:
        return {}, lambda _: 1
    return yaml.BaseLoader("").construct_document(roots[0]), partial(_line_of, roots[0])


def _line(item: Any) -> int:
    return item.start_mark.line + 1


def _line_of(node: Any, location: Location) -> int:
    """The line of the deepest part of `location` that the file has."""
    line = _line(node)
    for step in location:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            line = _line(node := node.value[step])
        elif isinstance(node, yaml.MappingNode):
            line, node = next(((_line(key), child) for key, child in node.value if key.value == step), (line, None))
    return line


class _Loader(yaml.BaseLoader):
    """Checks each node as PyYAML composes it, so that a limit stops the parse as soon as it is passed."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text, self._depth, self._values, self._characters = text, 0, 0, 0
        self._finished: dict[str, tuple[Any, int, int]] = {}  # by anchor: the node, its values and its characters

    def scan_to_next_token(self) -> None:
        """YAML allows a tab anywhere but in an indent. PyYAML refuses it after a colon or before a comment too."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            starts_line = not self._text[self.index - self.column : self.index].strip()
            while self.peek() in " \t":
                self.forward()
            if starts_line and not self.flow_level and self.peek() not in "#\n\0":
                raise DocumentError(self.line + 1, "this line is indented with a tab. Indent with spaces.")
            super().scan_to_next_token()

    def compose_node(self, parent: Any, index: Any) -> Any:
        # The anchors are kept from PyYAML, which allows a cycle and refuses a name that is given again.
        event, values, characters = self.peek_event(), self._values, self._characters
        anchor, event.anchor, line = event.anchor, None, _line(event)
        if isinstance(event, yaml.AliasEvent):
            if anchor not in self._finished:
                raise DocumentError(line, f"this *alias has no finished &anchor above it. {_QUOTE_IT}")
            self.get_event()
            node, *size = self._finished[anchor]
            self._spend(line, *size)
            return node
        if event.tag not in _STANDARD_TAGS:
            raise DocumentError(line, f"a !tag is not allowed in a spec. {_QUOTE_IT}")
        if isinstance(event, yaml.ScalarEvent):
            event.value = _scalar(event)
        elif self._depth >= MAX_DEPTH:
            raise DocumentError(line, f"this is nested more than {MAX_DEPTH} levels deep. Check the brackets.")
        self._spend(line, 1, len(getattr(event, "value", "")))
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.MappingNode):
            node.value = _merged(node.value)
        self._finished[anchor] = node, self._values - values, self._characters - characters
        return node

    def _spend(self, line: int, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} keys and values or {MAX_CHARACTERS:,} characters"
            advice = "Use fewer aliases, and ranges for hosts."
            raise DocumentError(line, f"with aliases expanded, the spec passes {limits} here. {advice}")


def _merged(pairs: list[Any]) -> list[Any]:
    """A mapping's own keys, each once, and then what its "<<" adds."""
    found: dict[str, Any] = {}
    sources: list[Any] = []
    for key, child in pairs:
        if not isinstance(key.value, str):
            raise DocumentError(_line(key), f"a key must be plain text. {_QUOTE_IT}")
        if key.value in found:
            name, first = quoted_key(key.value), _line(found[key.value][0])
            raise DocumentError(_line(key), f"duplicate key {name}, first set on line {first}. Keep one.")
        if key.value != "<<":
            found[key.value] = key, child
            continue
        sources += child.value if isinstance(child, yaml.SequenceNode) else [child]
        if not all(isinstance(source, yaml.MappingNode) for source in sources):
            raise DocumentError(_line(key), '"<<" merges keys and values. Give it an alias of a section.')
    for key, child in (pair for source in sources for pair in source.value):
        found.setdefault(key.value, (key, child))
    return list(found.values())


def _scalar(event: yaml.ScalarEvent) -> str:
    if "\ufffd" in event.value:
        raise DocumentError(_line(event), "this line has a character that is not valid UTF-8. Save the file as UTF-8.")
    if re.search("[\0\ud800-\udfff]", event.value):
        message = "a backslash escape here gives a character that is not allowed. Use single quotes."
        raise DocumentError(_line(event), message)
    plain = event.style is None and event.tag != "tag:yaml.org,2002:str"
    return Blank(event.value) if plain and event.value in ("", "~", "null", "Null", "NULL") else event.value


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> DocumentError:
    """Say it in our words: PyYAML's quote the file, and name the place where parsing gave up rather than the cause."""
    problem, context = error.problem or "", error.context or ""
    mark = error.problem_mark
    if "escape" in problem:
        advice = "A backslash in double quotes starts an escape. Use single quotes."
    elif "quoted scalar" in context:
        mark, advice = error.context_mark, "The quote that opens here is never closed. Close it."
    elif "flow" in context:
        mark = error.context_mark
        advice = "Close the bracket that opens here, and inside it quote any value with brackets, as in ['gpu[1-4]']."
    elif "simple key" in context:
        mark, advice = error.context_mark, 'Write "key: value", with a space after the colon.'
    elif "mapping values" in problem:
        advice = 'Check the indent, put a space after the colon on the line above, and quote a value that holds ": ".'
    else:
        advice = f"Check the indent against the lines above. {_QUOTE_IT}"
    lines = text.split("\n")
    number = min(mark.line + 1 if mark else 1, len(lines))
    if lines[number - 1].startswith("```"):
        advice = "Remove the ``` lines of the Markdown code fence."
    elif "\t" in lines[number - 1]:
        advice += " Replace the tab on this line with spaces."
    return DocumentError(number, f"this is not valid YAML. {advice}")
