"""How the report writes figures and names."""

import string


def percent(share: float) -> str:
    """A whole percentage, unless that would pass for all or for none."""
    if 0.995 <= share < 1:
        return f"{min(share, 0.999):.1%}"
    if 0 < share <= 0.005:
        return "<1%"
    return f"{share:.0%}"


def shortened(name: str, length: int = 26) -> str:
    """Without its middle, since long names often differ only at one end."""
    half = (length - 1) // 2
    return name if len(name) <= length else f"{name[:half]}…{name[-half:]}"


def letters(number: int) -> str:
    """A, B, …, Z, AA, …, from 0. Unlike a number, it is not taken for a class's own name."""
    before, last = divmod(number, 26)
    return (letters(before - 1) if before else "") + string.ascii_uppercase[last]
