"""The `plainnet` command: arguments and terminal output. Each command imports what it needs when it runs."""

import sys

from plainnet.cli.commands import app
from plainnet.errors import PlainnetError
from plainnet.terminal import printable


def main() -> None:
    try:
        app(prog_name="plainnet")
    except (PlainnetError, OSError) as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
