"""The error that users are meant to read."""

import errno


class HotsliceError(Exception):
    """A problem that the user can fix. Its message gives the cause, then the remedy."""


def format_error(error: HotsliceError | OSError) -> str:
    """The message for the terminal. It may quote a checkpoint, so it has no control characters."""
    message = str(error)
    if isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = (
                f"The disk is full{where}. Free some space, or put `results` and `store` on a "
                "larger disk, and run the same command again; finished work is kept."
            )
        elif error.errno == errno.EMFILE:
            message = (
                f"Too many files are open{where}. Raise the limit with `ulimit -n`, or lower "
                "`download.connections`, and run the same command again."
            )
        else:
            message = f"{error.strerror or error}{where}. Correct that, and run the command again."
    return "\n".join(map(escape_unprintable, message.split("\n")))


def escape_unprintable(text: str) -> str:
    """Text with its control characters escaped, so that no terminal interprets them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
