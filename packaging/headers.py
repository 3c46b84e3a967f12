"""Reads a public header as sections of commented declarations."""
import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# By header.
LIBRARIES = {"verbline": "verbline", "call": "verbline", "9p": "verbline-9p", "rpc": "verbline-rpc"}

FRAME = re.compile(
    r"^#(ifdef __cplusplus\n.*\n#endif|(if|endif|include|pragma|define \w+_H$).*)\n", re.M)
COMMENT = re.compile(r"/\*.*?\*/", re.S)


@dataclass
class Entry:
    comment: list[str]
    code: str = ""

    @property
    def function(self) -> str:
        found = re.match(r"(?!typedef)[\w *]+?\b(vbl_\w+)\(", self.code)
        return found[1] if found else ""

    @property
    def name(self) -> str:
        """Of a function, a struct or an enum."""
        found = re.match(r"((struct|enum) \w+) \{", self.code)
        return found[1] if found else self.function


@dataclass
class Section:
    title: str
    comment: list[str]
    entries: list[Entry] = field(default_factory=list)

    @property
    def functions(self) -> list[str]:
        return [entry.function for entry in self.entries if entry.function]


def comment_lines(comment: str) -> list[str]:
    return [line[3:].rstrip() for line in comment[:-2].rstrip().split("\n")]


def declaration_length(text: str) -> int:
    """To the end of the line on which the first declaration or macro ends."""
    blanked = COMMENT.sub(lambda comment: " " * len(comment[0]), text)
    for line_end in re.finditer("\n", blanked):
        code = blanked[:line_end.start()].rstrip()
        if code.startswith("#") and not code.endswith("\\"):
            return line_end.end()
        if code.endswith(";") and code.count("{") == code.count("}"):
            return line_end.end()
    raise ValueError(f"this declaration does not end: {text[:80]}")


def read(part: str) -> list[Section]:
    """The first section has the header's opening comment, whose first paragraph is its title."""
    text = FRAME.sub("", (ROOT / "include/verbline" / f"{part}.h").read_text())
    sections: list[Section] = []
    entry = None  # the one that the next line may belong to
    while text:
        comment = COMMENT.match(text)
        length = comment.end() + 1 if comment else 1
        if comment:
            lines = comment_lines(comment[0])
            entry = None
            if not sections or lines[0].startswith("----"):
                sections.append(Section(lines[0].strip("- "), lines[1:]))
            else:
                entry = Entry(lines)
                sections[-1].entries.append(entry)
        elif text[0] == "\n":
            entry = None
        else:
            length = declaration_length(text)
            if not entry or entry.code and (entry.name or Entry([], text[:length]).name):
                entry = Entry([])
                sections[-1].entries.append(entry)
            entry.code += text[:length]
        text = text[length:]
    return sections
