"""Read the manual's pages, and the commands and snippets in them."""

import re
import shlex

from helpers import REPO

PAGES = {path.name: path.read_text("utf-8") for path in [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]}


def section(page, heading):
    """Return the text from a heading to the next one."""
    return re.split(r"\n#+ ", PAGES[page].split(f"# {heading}\n")[1])[0]


def snippets(text):
    return re.findall(r"```python\n(.*?)```", text, re.S)


def shell_commands(text):
    """Return the words of each command in the `bash` and `console` blocks."""
    lines = []
    for language, block in re.findall(r"```(bash|console)\n(.*?)```", text, re.S):
        lines += block.splitlines() if language == "bash" else re.findall(r"^\$ (.*)", block, re.M)
    return [shlex.split(command, comments=True) for line in lines for command in line.split(" && ")]
