"""Whether a store's rows still show the images that they were encoded from.

The token cache's key covers the data files alone. So a store also lists each image file, with its size and its times.
"""

import json
from contextlib import suppress
from pathlib import Path


def stamp(path: str) -> bytes:
    """A line of that list."""
    facts = None
    with suppress(OSError):
        status = Path(path).stat()
        facts = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return json.dumps([path, facts]).encode() + b"\n"


def are_unchanged(listing: Path) -> bool:
    with listing.open("rb") as lines:
        return all(stamp(json.loads(line)[0]) == line for line in lines)
