"""Runs a program on a pseudo-terminal, and works out what a person would have seen there."""

import contextlib
import os
import re
import subprocess
import termios

from tests.support import environment, python_command

_TOKEN = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|.", re.DOTALL)


def on_a_terminal(*arguments, columns=200, **variables):
    """Returns all that Python, with these arguments, wrote to its terminal."""
    ours, theirs = os.openpty()
    if hasattr(termios, "tcsetwinsize"):
        termios.tcsetwinsize(theirs, (50, columns))
    command, written = [*python_command(), *map(str, arguments)], b""
    with subprocess.Popen(command, env=environment(**variables), stdout=theirs, stderr=theirs) as p:
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how Linux tells of the end
            while chunk := os.read(ours, 65536):
                written += chunk
    os.close(ours)
    assert p.returncode == 0, written.decode()[-5000:]
    return written.decode()


def screens(written):
    """Yields the lines that are not blank, before each move of the cursor and at the end."""
    rows, row, column = [[]], 0, 0
    for token in [*_TOKEN.findall(written), "\r"]:
        if token in ("\r", "\n", "\x1b[A"):
            yield [line for cells in rows if (line := "".join(cells).rstrip())]
            row = max(0, row + {"\r": 0, "\n": 1, "\x1b[A": -1}[token])
            column *= token == "\x1b[A"
            rows += [[]] * (row == len(rows))
        elif len(token) == 1:
            rows[row] += " " * (column + 1 - len(rows[row]))
            rows[row][column], column = token, column + 1


def last_screen(written):
    *_, last = screens(written)
    return last
