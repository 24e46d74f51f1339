"""Byte counts as people write and read them."""

import re
from decimal import Decimal

from hotslice.errors import HotsliceError

# humanfriendly alone takes "1,5GB" and "4 Gbit" for something else.
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt]i?b?|b|)", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """The bytes in a size such as "400GB", "4MiB" or 1024."""
    import humanfriendly

    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise HotsliceError(f"{size!r} is not a size. Write one like 400GB, 1.5TB or 4MiB.")
    number, unit = match.groups()
    return int(Decimal(number) * humanfriendly.parse_size(f"1{unit.lower().removesuffix('b')}b"))


def format_size(size: float) -> str:
    import humanfriendly  # Here, because most stages start without it.

    return humanfriendly.format_size(round(size))
