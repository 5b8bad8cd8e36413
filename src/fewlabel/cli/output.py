"""Where a result goes: words on standard output, unless JSON takes their place."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from fewlabel.runtime.launch import launch


def report(lines: Iterable[str], fields: Mapping[str, Any], as_json: bool) -> None:
    if launch().rank:
        return
    text = "\n".join(lines).encode(errors="replace").decode()  # file names may not be Unicode
    print(text, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(fields))
