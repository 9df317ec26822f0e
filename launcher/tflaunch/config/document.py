"""YAML text to dicts, lists and strings, with the line of each key.

Every scalar stays text, and the model decides what it means. That is why `no`, `010` and `4:00:00` survive.
No message here quotes the file's values, since any of them may be a secret under `env`.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from tflaunch.config.values import quoted

MAX_DEPTH = 20
MAX_VALUES = 20_000
MAX_CHARACTERS = 4_000_000

Location = tuple[str | int, ...]

_STANDARD_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "map", "seq")}
_SPECIAL_SPACE = re.compile(r"^[ -]*(?:\w+: *)?([\xa0\u2000-\u200b\u202f\u3000])", re.MULTILINE)
_QUOTE_IT = "If a value starts with a symbol, put it in single quotes."


class DocumentError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Blank(str):
    """A scalar that YAML reads as null. It keeps its spelling, as `~` may be a path and `null` a variable's value."""


@dataclass
class Node:
    value: Any
    line: int
    children: dict[str | int, "Node"] = field(default_factory=dict)
    key_lines: dict[str | int, int] = field(default_factory=dict)

    def line_of(self, location: Location) -> int:
        """The line of the deepest part of `location` that the file has."""
        node, line = self, self.line
        for step in location:
            if step not in node.children:
                break
            node, line = node.children[step], node.key_lines[step]
        return line

    def add(self, key: str | int, line: int, child: "Node") -> None:
        self.children[key] = child
        self.key_lines[key] = line
        if isinstance(self.value, list):
            self.value.append(child.value)
        else:
            self.value[key] = child.value


def quoted_key(key: str) -> str:
    """A key for a message. What follows `=` is a value that was written the shell's way."""
    name, equals, _ = key.partition("=")
    return quoted(f"{name}=..." if equals else name)


def parse(text: str) -> Node:
    # YAML takes such a space for a letter, which would silently become part of a key or a value.
    if pasted := _SPECIAL_SPACE.search(text):
        raise DocumentError(
            text.count("\n", 0, pasted.end()) + 1,
            f"this line has a non-breaking or other special space (U+{ord(pasted[1]):04X}). Retype it as a plain one.",
        )
    try:
        return _Builder(text).document()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise DocumentError(line, f"the control character U+{error.character:04X} is not allowed. Remove it.") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None


class _Parser(yaml.BaseLoader):
    """YAML allows a tab anywhere but in an indent, while PyYAML refuses it after a colon or before a comment too."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.peek() == "\t":
            starts_line = not self._text[self.index - self.column : self.index].strip()
            while self.peek() in " \t":
                self.forward()
            if starts_line and not self.flow_level and self.peek() not in "#\n\0":
                raise DocumentError(self.line + 1, "this line is indented with a tab. Indent with spaces.")
            super().scan_to_next_token()


class _Builder:
    """Builds from events, so that a limit stops the parse as soon as it is passed."""

    def __init__(self, text: str) -> None:
        self._parser = _Parser(text)
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Node:
        root = None
        while self._parser.check_event():
            if isinstance(self._parser.get_event(), yaml.DocumentStartEvent):
                node = self._node(depth=0)
                if isinstance(node.value, Blank):
                    continue
                if root is not None:
                    raise DocumentError(node.line, 'a second document starts here. Remove the "---" above it.')
                root = node
        return root or Node({}, 1)

    def _node(self, depth: int) -> Node:
        event = self._parser.get_event()
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise DocumentError(line, f"this *alias has no finished &anchor above it. {_QUOTE_IT}")
            node, values, characters = self._anchors[event.anchor]
            self._spend(line, values, characters)
            return node
        if event.tag is not None and event.tag not in _STANDARD_TAGS:
            raise DocumentError(line, f"a !tag is not allowed in a spec. {_QUOTE_IT}")
        values, characters = self._values, self._characters
        if isinstance(event, yaml.ScalarEvent):
            self._spend(line, 1, len(event.value))
            node = _scalar(event, line)
        elif depth >= MAX_DEPTH:
            raise DocumentError(line, f"this is nested more than {MAX_DEPTH} levels deep. Check the brackets.")
        else:
            self._spend(line, 1, 0)
            fill = self._list if isinstance(event, yaml.SequenceStartEvent) else self._mapping
            node = fill(line, depth + 1)
            self._parser.get_event()
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - values, self._characters - characters
        return node

    def _spend(self, line: int, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise DocumentError(
                line,
                f"with aliases expanded, the spec passes {MAX_VALUES:,} keys and values or {MAX_CHARACTERS:,} "
                "characters here. Use fewer aliases, and ranges for hosts.",
            )

    def _list(self, line: int, depth: int) -> Node:
        node = Node([], line)
        while not self._parser.check_event(yaml.SequenceEndEvent):
            item = self._node(depth)
            node.add(len(node.value), item.line, item)
        return node

    def _mapping(self, line: int, depth: int) -> Node:
        node = Node({}, line)
        merged: list[Node] = []
        while not self._parser.check_event(yaml.MappingEndEvent):
            key, child = self._node(depth), self._node(depth)
            if not isinstance(key.value, str):
                raise DocumentError(key.line, f"a key must be plain text. {_QUOTE_IT}")
            name = str(key.value)
            if name in node.children:
                first = node.key_lines[name]
                raise DocumentError(key.line, f"duplicate key {quoted_key(name)}, first set on line {first}. Keep one.")
            if name == "<<":
                merged += child.children.values() if isinstance(child.value, list) else [child]
                if not all(isinstance(source.value, dict) for source in merged):
                    raise DocumentError(key.line, '"<<" merges keys and values. Give it an alias of a section.')
            else:
                node.add(name, key.line, child)
        for source in merged:
            for inherited, child in source.children.items():
                if inherited not in node.children:
                    node.add(inherited, source.key_lines[inherited], child)
        return node


def _scalar(event: yaml.ScalarEvent, line: int) -> Node:
    if "\ufffd" in event.value:
        raise DocumentError(line, "this line has a character that is not valid UTF-8. Save the file as UTF-8.")
    if re.search("[\0\ud800-\udfff]", event.value):
        raise DocumentError(line, "a backslash escape here gives a character that is not allowed. Use single quotes.")
    plain = event.style is None and event.tag != "tag:yaml.org,2002:str"
    blank = plain and event.value in ("", "~", "null", "Null", "NULL")
    return Node(Blank(event.value) if blank else event.value, line)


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
