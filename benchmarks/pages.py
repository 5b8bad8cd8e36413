"""The report's time and size, and how soon the labelling page shows the next image.

python benchmarks/pages.py RUN IMAGES WORK

IMAGES holds class folders, whose names answer the page. WORK gets screenshots of both pages.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

from common import fewlabel, report

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browsing import chromium, labelling, watched

_SCREENS = {"wide": {"width": 1280, "height": 800}, "narrow": {"width": 390, "height": 800}}
# From the key's own time stamp to the frame after the one that has the next image, decoded.
_STOPWATCH = """() => {
  window.delays = [];
  addEventListener("keydown", async (event) => {
    if (!/^[0-9]$/.test(event.key)) return;
    await document.querySelector("#stage img").decode();
    requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - event.timeStamp)));
  });
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "images", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--keys", type=int, default=60)
    parser.add_argument("--reports", type=int, default=3, help="0 for the labelling page alone")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    page_file, labels = args.work.resolve() / "report.html", args.work.resolve() / "labels.csv"
    labels.unlink(missing_ok=True)
    for _ in range(args.reports):
        done = fewlabel(
            "report", args.run, "--images", args.images, "--out", page_file, "--overwrite"
        )
        report(report_seconds=round(done.seconds, 1), megabytes=done.result["bytes"] / 1e6)
    words = args.run.resolve(), args.images.resolve(), "--labels", labels
    with chromium() as browser, watched(browser) as (page, trouble), labelling(*words) as (_, url):

        def photograph(name: str, *, whole: bool = False) -> None:
            for screen, size in reversed(_SCREENS.items()):
                page.set_viewport_size(size)
                page.wait_for_timeout(500)
                page.screenshot(path=args.work / f"{name}-{screen}.png", full_page=whole)

        if args.reports:
            page.goto(page_file.as_uri())
            photograph("report", whole=True)
        page.goto(url)
        page.wait_for_selector("#stage img")
        page.evaluate(_STOPWATCH)
        classes = page.locator("#classes span").all_inner_texts()
        for _ in range(args.keys):
            page.wait_for_timeout(400)  # a fast labeller
            page.keyboard.press("1234567890"[classes.index(page.inner_text("#name").split("/")[0])])
        photograph("label")
        delays = page.evaluate("delays")
        page.click("#to-confirm")
        page.wait_for_selector("#grid img")
        photograph("grid")
        report(
            keys=len(delays),
            load=round(os.getloadavg()[0], 1),
            median_ms=round(statistics.median(delays)),
            slowest_ms=round(max(delays)),
            errors=trouble,
        )


if __name__ == "__main__":
    main()
