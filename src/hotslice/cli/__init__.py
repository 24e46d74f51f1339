"""The `hotslice` command. This module imports little, so that Ctrl-C is handled from the start."""

import os
import sys

from hotslice.errors import HotsliceError, format_error


def main() -> int:
    try:
        from hotslice.cli.app import run_command

        return run_command(sys.argv[1:])
    except BrokenPipeError:  # Such as `| head`. Python would complain as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (HotsliceError, OSError) as error:
        print(f"hotslice: {format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
