"""The options of the commands that put a finished model to work."""

from dataclasses import KW_ONLY
from pathlib import Path

from fewlabel.errors import InputError, require_extra, some_of
from fewlabel.options import shared, values
from fewlabel.options.declaration import Options, option

EXPORT_FORMATS = ("onnx", "timm", "transformers")
_MOST_ON_A_SHEET = 1000


_MAX_MISS = "Answer CLASS wherever needed to miss at most RATE of it."


class ModelPredictOptions(shared.TileOptions, shared.OverwriteOption, shared.ImagesArgument):
    out: values.OptionalPath = option(
        "FILE.csv", "Gets the answers, which are otherwise printed; or .xlsx.", default=None
    )
    _: KW_ONLY
    sort_into: values.OptionalPath = option(
        "DIR", "Gets a folder of links for each class.", default=None
    )
    min_confidence: float = option(
        "P", "Leave the label blank below this confidence, or if unfamiliar.", default=0.0
    )
    max_error: float | None = option(
        "E", "Answer only where the error should stay under this.", default=None
    )
    queue: values.OptionalPath = option(
        "FILE.csv",
        "Gets the images left blank, for `label`. Beside --out by default.",
        default=None,
    )
    probabilities: bool = option("", "Add a column p:CLASS for each class.", default=False)
    map: values.OptionalPath = option(
        "FILE", "Gets the windows' answers, as .png, .tif or .geojson.", default=None
    )
    heatmaps: values.OptionalPath = option(
        "DIR", "Gets a picture of each image's evidence. Adds its peak as x and y.", default=None
    )
    max_miss: values.MaxMiss = option("CLASS=RATE", _MAX_MISS, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.map:
            self._check_map(self.map)
        if not 0 <= self.min_confidence <= 1:
            raise InputError("--min-confidence is a probability. Give 0 to 1, as in 0.9.")
        if self.max_error is not None and not 0 < self.max_error < 1:
            raise InputError("--max-error is a fraction between 0 and 1. For 5%, give 0.05.")
        if self.max_miss and (self.max_error or self.min_confidence):
            raise InputError(
                "--max-miss gives doubtful images its class, while --max-error and "
                "--min-confidence leave them blank. Use one of the two ways."
            )
        if self.heatmaps and self.sort_into and self.heatmaps.resolve() == self.sort_into.resolve():
            raise InputError("--heatmaps and --sort-into are one folder. Give each its own.")
        if self.queue and self.queue.suffix.lower() != ".csv":
            raise InputError("`label` opens CSV files. End --queue in .csv.")
        if self.queue and self.out and self.queue.resolve() == self.out.resolve():
            raise InputError("--queue and --out are one file. Give each its own.")

    def _check_map(self, file: Path) -> None:
        if file.suffix.lower() not in (".png", ".tif", ".tiff", ".geojson"):
            raise InputError("End --map in .png for a picture, or in .tif or .geojson for a GIS.")
        if self.out and file.resolve() == self.out.resolve():
            raise InputError("--map and --out are one file. Give each its own.")
        if file.suffix.lower() in (".tif", ".tiff"):
            require_extra("rasterio", extra="geo", purpose="Writing a GeoTIFF")

    @property
    def has_no_output(self) -> bool:
        return not (self.out or self.sort_into or self.map)

    @property
    def queue_file(self) -> Path | None:
        if self.queue or not (self.max_error and self.out):
            return self.queue
        return self.out.with_name(f"{self.out.stem}-queue.csv")


class PredictOptions(ModelPredictOptions, shared.DeviceOptions, shared.RunArgument):
    """Label every image in a folder."""


class AuditOptions(
    shared.TileOptions,
    shared.ColumnOptions,
    shared.DeviceOptions,
    shared.ImagesArgument,
    shared.RunArgument,
):
    """Measure each class's share of a collection, the model's accuracy there, and drift."""

    labels: values.Source = option(
        "SAMPLE", "Labels for a sample from `suggest --audit` or --random.", default=None
    )


class ModelEmbedOptions(
    shared.ImageSizeOption,
    shared.BandOptions,
    shared.TileOptions,
    shared.OverwriteOption,
    shared.ImagesArgument,
):
    out: values.OptionalPath = option(
        "FILE.npz", "Gets paths and embeddings.", default=None, required=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out and self.out.suffix.lower() == ".xlsx":
            raise InputError("`embed` writes NumPy's arrays, not a workbook. End --out in .npz.")


class EmbedOptions(ModelEmbedOptions, shared.ModelAndImages):
    """Compute the features of every image in a folder."""


class SearchOptions(
    shared.BandOptions, shared.TileOptions, shared.OverwriteOption, shared.ModelAndImages
):
    """Find the images that are most like one."""

    query: values.Source = option("QUERY_IMAGE", "The image to find others like.", argument=True)
    out: values.OptionalPath = option(
        "FILE", "A table (.csv, .xlsx) or a contact sheet (.png, .jpg).", default=None
    )
    _: KW_ONLY
    n: int = option("N", "How many images.", default=20, count=True)
    budget: values.TimeLimit = option(
        "TIME", "Time for embedding: no limit by default.", default=None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        query, out = self.query, self.out
        if query is None or (isinstance(query, Path) and not query.is_file()):
            raise InputError(f"{query} is not a file. Give one image as QUERY_IMAGE.")
        if out and out.suffix.lower() not in (".csv", ".xlsx"):
            if out.suffix.lower() not in (".png", ".jpg", ".jpeg"):
                raise InputError(
                    "End --out in .xlsx or .csv for a table, or in .png or .jpg for a sheet."
                )
            if self.n > _MOST_ON_A_SHEET:
                raise InputError(
                    f"A sheet holds {_MOST_ON_A_SHEET:,} images. Lower -n, or write .csv."
                )


class ReportOptions(shared.OverwriteOption, shared.DeviceOptions, shared.RunArgument):
    """Show how far to trust a run, in one HTML file."""

    out: values.OptionalPath = option("FILE.html", "RUN/report.html by default.", default=None)
    _: KW_ONLY
    images: values.Source = option("IMAGES", "Where they are, if they moved.", default=None)


class ExportOptions(shared.ImageSizeOption, shared.OverwriteOption):
    """Write a model that runs without fewlabel, and check it against the original."""

    run: values.Name = option("RUN", "A run folder, or any other model.", argument=True)
    out: values.APath = option("PATH", "A file for onnx, and else a folder.")
    _: KW_ONLY
    format: str = option("NAME", "onnx, timm or transformers.", default="onnx")
    int8: bool = option("", "Quantise the ONNX file, and check it on real images.", default=False)
    images: values.Source = option(
        "IMAGES", "For --int8, timm and transformers: the run's own by default.", default=None
    )
    max_miss: values.MaxMiss = option("CLASS=RATE", _MAX_MISS, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_miss and self.format != "onnx":
            raise InputError("--max-miss is for --format onnx. Drop one of the two.")
        if self.int8 and self.format != "onnx":
            raise InputError("--int8 is for --format onnx. Drop one of the two.")
        if self.images is not None and self.format == "onnx" and not self.int8:
            raise InputError("With --format onnx, --images is for --int8. Add that, or drop it.")
        if self.format not in EXPORT_FORMATS:
            raise InputError(
                f"There is no --format {self.format!r}. Use one of {some_of(EXPORT_FORMATS)}."
            )
        if self.format == "onnx":
            require_extra("onnx", "onnxruntime", "onnxscript", extra="onnx", purpose="Writing ONNX")

    @property
    def out_file(self) -> Path | None:
        return self.out if self.format == "onnx" else None


class CacheOptions(Options, kw_only=True):
    """Show or clear the cache of decoded images and features."""

    clear: bool = option("", "Delete all that is cached.", default=False)
