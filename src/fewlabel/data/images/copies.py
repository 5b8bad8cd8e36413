"""Images whose files are the same, byte for byte."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable

from fewlabel.data.images.kinds import MOST_FILE_BYTES
from fewlabel.data.images.origins import Images, content, size_of

_FIRST_BYTES = 1 << 14


def exact_copies(images: Images, *, across: Collection[str] = ()) -> list[list[str]]:
    """Groups of names. With `across`, only those that have a name in it and a name outside it.

    A file is read only as far as it takes to tell it from the others of its size.
    """

    def wanted(group: list[str]) -> bool:
        return 0 < sum(name in across for name in group) < len(group) if across else len(group) > 1

    def divide(groups: Iterable[list[str]], key: Callable[[str], Hashable]) -> list[list[str]]:
        parts = defaultdict(list)
        for number, group in enumerate(groups):
            for name in group:
                if (value := key(name)) is not None:
                    parts[number, value].append(name)
        return [*filter(wanted, parts.values())]

    def digest(limit: int) -> Callable[[str], bytes | None]:
        def of(name: str) -> bytes | None:
            read = content(images[name], limit)
            return hashlib.sha256(read).digest() if read else None

        return of

    groups = divide([sorted(images)], lambda name: size_of(images[name]))
    return divide(divide(groups, digest(_FIRST_BYTES)), digest(MOST_FILE_BYTES))
