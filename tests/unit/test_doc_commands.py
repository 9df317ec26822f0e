"""The commands and options in README.md and docs/ exist, and all that exist are in the reference.

A page names them as `tflaunch CMD --option` in any code, and as `CMD --option` or a bare `--option` in inline code.
"""

import re
from collections import namedtuple
from itertools import dropwhile
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from tflaunch.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MAIN = typer.main.get_command(app)
COMMANDS = {"tflaunch": MAIN, **MAIN.commands}
WORD = re.compile(r"""(?:[^\s"']|"[^"]*"|'[^']*')+""")
OPTION = re.compile(r"--[a-z][a-z0-9-]*|-[a-z]\b")
LONG_OPTION = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
BEFORE_A_PROGRAM = re.compile(r"\w+=.*|\w+:|env|exec|nohup|srun|sudo|time|(\S*/)?python3?|-m")
BARE, FOREIGN = "bare", "foreign"

# `owner` is a command, BARE where the page names none, or FOREIGN for another program or the user's script.
Mention = namedtuple("Mention", "owner option", defaults=[None])


def options_of(command):
    options = (param for param in command.params if param.param_type_name == "option")
    return {"--help": None} | {name: option for option in options for name in option.opts + option.secondary_opts}


def code_in(page):
    """Each line of code, and whether it is inline."""
    for block in MarkdownIt().enable("table").parse(page):
        yield from ((child.content, True) for child in block.children or [] if child.type == "code_inline")
        if block.type in ("fence", "code_block") and block.info != "python":
            content = block.content.replace("\\\n", " ")
            # Where there are prompts, the other lines are output. That can advise a command, in backticks.
            yield from ((line, False) for line in re.findall(r"(?m)^\$ (.*)", content) or content.splitlines())
            yield from ((advice, True) for advice in re.findall(r"`([^`\n]+)`", content))


def calls_in(line):
    """The words of each command of a line, without the brackets of a synopsis or the commas of a YAML list."""
    for call in re.split(r"&&|;|\s\|\|?\s", re.sub(r"(^|\s)#.*", "", line)):
        yield [word.strip("[],!") for word in WORD.findall(call)]


def foreign(words):
    return [Mention(FOREIGN, option) for option in LONG_OPTION.findall(" ".join(words))]


def arguments_of(name, words):
    command, rest = COMMANDS[name], iter(words)
    known, runs_a_script = options_of(command), not command.context_settings.get("allow_interspersed_args", True)
    yield Mention(name)
    for word in rest:
        if found := OPTION.match(word):
            yield Mention(name, found[0])
            if found[0] not in known or (runs_a_script and "-m" in getattr(known[found[0]], "opts", ())):
                break
            if (option := known[found[0]]) and not option.is_flag and word == found[0]:
                next(rest, None)
        elif word == "--" or (runs_a_script and word not in ("OPTIONS", "...", "…")):
            break
    yield from foreign(rest)


def mentions_in_call(words, is_inline):
    program, *rest = list(dropwhile(BEFORE_A_PROGRAM.fullmatch, words)) or [""]
    if re.fullmatch(r"(\S*(scripts|bin)/)?tflaunch", program) and rest:
        if rest[0] in COMMANDS:
            return arguments_of(rest[0], rest[1:])
        if OPTION.match(rest[0]):
            return arguments_of("tflaunch", rest)
        return [Mention(rest[0])] if re.fullmatch(r"[a-z-]+", rest[0]) else []
    if is_inline and words and words[0] in MAIN.commands:
        return arguments_of(words[0], words[1:])
    if is_inline and words and words[0].startswith("--"):
        return [Mention(BARE, found[0]) for found in map(LONG_OPTION.match, words) if found]
    return foreign(words)


def mentions(page):
    calls = ((words, is_inline) for line, is_inline in code_in(page) for words in calls_in(line))
    return {mention for call in calls for mention in mentions_in_call(*call)}


def options_of_files_named_in(page):
    """The options in this project's other programs, for a page that speaks of them."""
    patterns = {"scripts/": "scripts/**/*", "workloads/": "workloads/*.py", "Dockerfile": "docs/Dockerfile"}
    paths = (path for sign, pattern in patterns.items() if sign in page for path in ROOT.glob(pattern))
    sources = (path.read_text() for path in paths if path.is_file() and path.suffix in ("", ".py"))
    return {option for source in sources for option in LONG_OPTION.findall(source)}


def unknown(page):
    """A bare option may be any command's, or one that the page shows with another program."""
    found = mentions(page)
    known = {name: {None, *options_of(command)} for name, command in COMMANDS.items()}
    known[FOREIGN] = {option for owner, option in found if owner == FOREIGN}
    known[BARE] = options_of_files_named_in(page).union(*known.values())
    wrong = ((owner, option) for owner, option in found if option not in known.get(owner, ()))
    return sorted(" ".join(word for word in pair if word not in (None, BARE)) for pair in wrong)


def undocumented(pages):
    """One spelling of an option is enough, with its command or bare."""
    found = set().union(*map(mentions, pages))
    missing = {name for name in MAIN.commands if Mention(name) not in found}
    for name, command in COMMANDS.items():
        for option in filter(None, options_of(command).values()):
            if not any(Mention(owner, spelling) in found for owner in (name, BARE) for spelling in option.opts):
                missing.add(f"{name} {max(option.opts, key=len)}")
    return sorted(missing)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_option_exists(page):
    assert unknown(page.read_text()) == []


def test_every_command_and_option_is_in_the_reference_or_a_page_that_it_links_to():
    reference = (ROOT / "docs/commands.md").read_text()
    linked = {ROOT / "docs" / name for name in re.findall(r"\]\(([\w./-]+\.md)[#)]", reference)}
    assert undocumented([reference, *(page.read_text() for page in linked)]) == []


@pytest.mark.parametrize(
    ("page", "wrong"),
    [
        ("`tflaunch begin train.py`", "begin"),
        ("`tflaunch --edition`", "tflaunch --edition"),
        ("    scripts/tflaunch up --name a --wrokers=2 train.py", "up --wrokers"),
        ("    tflaunch up --detach --epochs 5 train.py", "up --epochs"),
        ("```sh\ncd demo && A=1 tflaunch down \\\n  --fresh\n```", "down --fresh"),
        ("```console\n$ tflaunch ls\ntflaunch said: use `tflaunch resume a`\n```", "resume"),
        ("```yaml\ncommand: [tflaunch, worker, --detach, train.py]\n```", "worker --detach"),
        ("1. Type:\n\n       python -m tflaunch logs a -x", "logs -x"),
        ("Use `status\n--now`.", "status --now"),
        ("| A |\n| --- |\n| `up [OPTIONS] [--shares even\\|auto] [--json] SCRIPT` |", "up --json"),
        ("Add `--workers 2 --no-gaurd`.", "--no-gaurd"),
        ("Add `--rehearse`.", "--rehearse"),
    ],
)
def test_a_wrong_command_or_option_is_found(page, wrong):
    assert unknown(page) == [wrong]


@pytest.mark.parametrize(
    "page",
    [
        "`tflaunch up -n 2 --env 'A=b --c' --raw train.py --epochs 5` takes `--epochs`.",
        "`tflaunch restart a -- --epochs 5`",
        "    tflaunch status --json | jq --raw-output .state  # or tflaunch ls --all",
        "`pip install --quiet tflaunch --upgrade` prints more without `--quiet`.",
        "`scripts/gpu-check` takes `--rehearse`.",
        "`tflaunch COMMAND --help`, `tflaunch up --help` and `tflaunch.track`",
    ],
)
def test_the_options_of_scripts_and_other_programs_are_theirs(page):
    assert unknown(page) == []


def test_a_command_or_option_that_no_page_has_is_found():
    missing = undocumented(["`down --now`, `logs -f`, `status --json`, `--fresh` and `up train.py --detach`"])
    assert {"wait", "logs --rank", "ls --json", "up --detach"} <= set(missing)
    assert not {"down", "down --now", "logs --follow", "status --json", "restart --fresh"} & set(missing)
