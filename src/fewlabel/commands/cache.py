"""`cache`: where the cache is and what it holds."""

from collections.abc import Iterator

from fewlabel.options.applying import CacheOptions
from fewlabel.results import CacheResult
from fewlabel.runtime import cache


def run(options: CacheOptions) -> CacheResult:
    limit = cache.limit_bytes()
    if options.clear:
        cache.clear()
    held = cache.collections()
    return CacheResult(str(cache.cache_folder()), len(held), sum(held.values()), limit)


def summary(result: CacheResult, options: CacheOptions) -> Iterator[str]:
    yield f"Folder: {result.folder} (FEWLABEL_CACHE)"
    yield f"Limit: {result.limit_bytes / 1e9:,.2f} GB (FEWLABEL_CACHE_LIMIT)"
    yield f"Collections: {result.collections:,}, in {result.bytes / 1e9:,.2f} GB"
