"""The `plainnet` command: arguments and terminal output. Each command imports what it needs when it runs."""

import io
import sys

from plainnet.cli.commands import app
from plainnet.errors import PlainnetError
from plainnet.terminal import printable


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the console cannot show is no error
    try:
        app(prog_name="plainnet")
    except (PlainnetError, OSError) as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
