"""The function that looks after the cache of decoded images."""

from fewlabel.results import CacheResult


def cache(*, clear: bool = False) -> CacheResult:
    """Say where the cache is and what it holds, after emptying it if asked."""
    from fewlabel.data.cache import folder as cache_folder

    limit = cache_folder.limit_bytes()
    if clear:
        cache_folder.clear()
    held = cache_folder.collections()
    return CacheResult(str(cache_folder.cache_folder()), len(held), sum(held.values()), limit)
