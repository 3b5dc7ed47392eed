"""Text that is stored or shared names no folder, user or host."""

import getpass
import os
import re
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_ROOT = r"""
    (?: \bfile:// | (?<![\w./\\)\]}<*]) | (?<=-[IL]) )  # not within a word, a URL or a formula
    (?: ~?/(?=[\w.]) | [A-Za-z]:(?:\\+|/(?!/)) | \\{2,4}(?=[\w.-]+\\) )
"""
_WORD = r"""(?: [^\s'"<>\\/] | (?<=\w)'(?=\w) )+"""
_FOLDER = rf"""
    {_WORD} (?: [ ](?![-~]) {_WORD} (?<![:,]) ){{0,4}}  # its name may have spaces
    (?<![(=]) [\\/]+
"""
_FILE = r"""[^\s\\/]*\.\w{1,12}[:,]?[ ](?!\(\d)"""
"""A name with an ending, and then a space: the path ends here."""
_PATH = re.compile(rf"{_ROOT} (?: (?!{_FILE}) {_FOLDER} )*", re.VERBOSE)


def without_folders(text: str) -> str:
    """Each absolute path becomes its last name. In doubt, too much is taken out."""
    if "/" not in text and "\\" not in text:  # as in nearly every row of a table
        return text
    for known in (Path.cwd(), Path.home()):  # whatever their names hold
        text = text.replace(f"{known}{os.sep}", "/") if known.parts[2:] else text
    return _PATH.sub("", text)


@cache
def _names() -> dict[str, str]:
    names = {socket.gethostname(): "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return {name: mark for name, mark in names.items() if len(name) > 3 and name != "root"}


def anonymous(message: str) -> str:
    """For an error's message, which may hold anything."""
    message = without_folders(message)
    for name, mark in _names().items():
        message = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", mark, message)
    return message


def placeless(value: Any) -> Any:
    """A parameter's value. Text that is an absolute path becomes its last name."""
    if isinstance(value, dict):
        return {placeless(key): placeless(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(placeless, value))
    if not isinstance(value, str):
        return value
    last = re.split(r"[\\/]", value.rstrip("\\/"))[-1]
    return last if _PATH.match(value) else without_folders(value)
