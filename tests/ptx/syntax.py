"""The text of one kernel, as a list of instructions."""

import re
from functools import cache
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str
    """A predicate, perhaps after a "!"."""
    name: list[str]
    """Split at its dots."""
    operands: list[str]
    scope: int
    """Inline assembly repeats its labels, so each counts with the number of those before it."""


class Program(NamedTuple):
    parameters: list[str]
    threads: int
    code: list[Instruction]
    labels: dict


@cache
def listed(text):
    """Split at the commas that are in no bracket. Braces around the whole are dropped."""
    text = re.sub(r"^\{([^{}]*)\}$", r"\1", text.strip())
    return [part.strip() for part in re.findall(r"(?:\[[^]]*]|\{[^}]*}|[^,])+", text)]


@cache
def parse(ptx):
    text = re.sub(r"//.*|\.loc\s.*|\.file.*|\.pragma.*", "", ptx.partition(".section")[0])
    head, body = text.partition(".entry")[2].split("\n{", 1)
    code, labels, scope = [], {}, 0
    for statement in body.split(";"):
        while start := re.match(r"\s*(?:[{}]|([\w$]+):(?!:))", statement):
            statement, label = statement[start.end() :], start[1]
            if label and statement.lstrip().startswith(".branchtargets"):
                labels[label] = listed(statement.partition(".branchtargets")[2])
            elif label:
                scope += label[0] != "$"
                labels[label if label[0] == "$" else (label, scope)] = len(code)
        if found := re.match(r"\s*(?:@(\S+)\s+)?([a-z][\w.:]*)(.*)", statement, re.DOTALL):
            code.append(Instruction(found[1], found[2].split("."), listed(found[3] + ","), scope))
    threads = int(re.search(r"reqntid (\d+)", head)[1])
    return Program(re.findall(r"\.param .*?(\w+_param_\d+)", head), threads, code, labels)
