"""Reads the command's pages of help."""
import re
import subprocess
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Option:
    spelling: str
    value: str
    meaning: str


@dataclass(frozen=True)
class Page:
    name: str
    usage: str
    text: list[str]
    options: list[Option]
    addresses: str
    examples: str

    def own_options(self, common: "Page") -> list[Option]:
        return [option for option in self.options if option not in common.options]

    def paragraphs(self, common: "Page") -> list[str]:
        shared = [each.spelling.split()[-1] for each in self.options if each in common.options]
        if len(shared) == len(common.options):
            return [*self.text, "It takes all the common options."]
        return [*self.text, *[f"Of the common options it takes {', '.join(shared)}."][:len(shared)]]


def read(command: Path, *words: str) -> Iterator[Page]:
    """The page of that command or group, and those of all the commands in it."""
    usage, *blocks = subprocess.check_output([str(command), "help", *words],
                                             text=True).rstrip().split("\n\n")
    titled = {title: body for block in blocks
              for title, body in re.findall(r"\A(\w+):\n(.*)", block, re.S)}
    options = re.findall(r"^ +((?:-\w, )?--[\w-]+)((?: [A-Z]+)?) +(.*)",
                         re.sub(r"\n {7,}", " ", titled.get("Options", "")), re.M)
    if words:
        yield Page(" ".join(words), usage.removeprefix("Usage: "),
                   [" ".join(block.split()) for block in blocks if not re.match(r"\w+:\n", block)],
                   [Option(*option) for option in options],
                   textwrap.dedent(titled.get("Addresses", "")),
                   textwrap.dedent(titled["Examples"]))
    for name in re.findall(r"^  (\w+)", titled.get("Commands", ""), re.M):
        yield from read(command, *words, name)
