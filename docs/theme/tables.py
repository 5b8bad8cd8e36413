"""MkDocs hooks that make the manual's tables read well, as they do on GitHub."""

import re
from itertools import cycle


def on_page_content(html: str, **_: object) -> str:
    return re.sub(r"<table>.*?</table>", lambda table: _tidied(table[0]), html, flags=re.DOTALL)


def _tidied(table: str) -> str:
    # GitHub needs a bar in a cell's code to be escaped, and Python-Markdown shows the backslash.
    table = table.replace("\\|", "|")
    # On a phone, tables.css stacks a row's cells, each after its heading.
    found = re.findall(r"<th(?: [^>]*)?>(.*?)</th>", table)
    headings = cycle(re.sub("<.*?>", "", each).replace('"', "&quot;") for each in found)
    return re.sub("<td", lambda _: f'<td data-heading="{next(headings)}"', table)
