"""The commands and their flags. Slow imports are deferred until a command needs them."""

import argparse
import codecs
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from .. import __version__
from .algorithms import ALGORITHMS, PARAMETER_PREFIX, add_parameters
from .terminal import print_diagnostic

_CHOOSE_K_ALGORITHMS = ("kmeans", "minibatch-kmeans", "agglomerative", "birch", "spectral")
_CHOOSE_K_METRICS = ("euclidean", "manhattan", "cosine")


class _LazyParser(argparse.ArgumentParser):
    """A parser that calls `configure` to add its arguments only when its command is selected."""

    def __init__(self, *, configure: Callable[[Any], None] | None = None, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self._configure = configure

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        configure = self._configure
        self._configure = None
        if configure:
            configure(self)
        return super().parse_known_args(*args, **kwargs)

    def error(self, message: str) -> NoReturn:
        print_diagnostic("error", f"{message.rstrip('.')}. See {self.prog} --help.")
        self.exit(2)


def _make_lazy_command(module: str) -> Callable[[argparse.Namespace], None]:
    def run_command(options: argparse.Namespace) -> None:
        importlib.import_module(f"{__package__}.commands.{module}").run_command(options)

    return run_command


def _parse_integer(minimum: int, text: str) -> int:
    if not (text.isascii() and text.isdigit() and minimum <= int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"must be an integer >= {minimum}; got {text!r}")
    return int(text)


def _parse_separator(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(text.encode()) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one character, tab or space; got {text!r}")
    return text


def _parse_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a known encoding") from None


def _add_device_argument(parser: Any) -> None:
    parser.add_argument(
        "--device", help="auto, cpu, cuda or cuda:N (default: GPUCLUSTER_DEVICE, then auto)"
    )


def _add_common_arguments(parser: Any, *, seed: bool = True) -> None:
    if seed:
        text = "the random seed (default: 0)"
        parser.add_argument(
            "--seed", type=partial(_parse_integer, 0), default=0, metavar="N", help=text
        )
    _add_device_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _add_input_arguments(parser: Any) -> None:
    text = "CSV, TSV or .jsonl (also .gz), .xlsx, .parquet or a directory of its parts, .npy, "
    text += ".npz, or - for standard input"
    parser.add_argument("file", metavar="FILE", help=text)
    add = parser.add_argument_group("reading FILE").add_argument
    repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "VALUE"}
    add("--missing", help="a missing-value sentinel; may be repeated", **repeated)
    add("--not-missing", help="a valid value that looks like a sentinel", **repeated)
    add("--sheet", metavar="NAME", help="of a workbook, by name or number (default: the first)")
    add("--array", metavar="NAME", help="of a .npz file (default: its only matrix, or X)")
    add(
        "--header", type=partial(_parse_integer, 1), metavar="LINE", help="the line of column names"
    )
    add("--no-header", action="store_const", const=0, dest="header", help="every line is data")
    add(
        "--separator",
        type=_parse_separator,
        metavar="CHAR",
        help="between fields; also tab or space",
    )
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , where 1,234 is ambiguous")
    text = "(default: utf-8, or detected from the byte-order mark)"
    add("--encoding", type=_parse_encoding, metavar="NAME", help=text)


def _add_column_arguments(parser: Any) -> None:
    add = parser.add_argument_group("columns").add_argument
    repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "A,B"}
    add("--columns", help="use only these (default: all numeric feature columns)", **repeated)
    add("--exclude", help="do not use these", **repeated)
    add("--categorical", help="also use these, one-hot encoded", **repeated)
    add("--scale", action="store_true", help="give each numeric column mean 0 and variance 1")
    add("--lat", metavar="COLUMN", help="latitude in degrees; makes distances such as --eps meters")
    add("--lon", metavar="COLUMN", help="longitude in degrees")


def _add_output_arguments(parser: Any, plot_subject: str | None = None) -> None:
    add = parser.add_argument_group("output").add_argument
    text = "the table with a column `cluster` (.csv, .tsv, .gz, .parquet), or the labels (.npy)"
    add("-o", "--output", metavar="OUT", help=text)
    if plot_subject:
        add("--save", metavar="MODEL", help="the model, for `gpucluster predict`")
        add("--plot", metavar="PNG", help=f"a plot of {plot_subject} (.png, .svg, .pdf)")


def _configure_algorithm(algorithm: str, parser: Any) -> None:
    add_parameters(parser, algorithm)
    _add_output_arguments(parser, "the clusters")
    _add_column_arguments(parser)
    _add_input_arguments(parser)
    _add_common_arguments(parser)
    parser.set_defaults(run_command=_make_lazy_command("fit"), algorithm=algorithm)


def _configure_fit(parser: Any) -> None:
    parser.epilog = "`gpucluster fit ALGORITHM --help` lists the flags."
    algorithms = parser.add_subparsers(title="algorithms", metavar="ALGORITHM", required=True)
    for name, (_, text) in ALGORITHMS.items():
        usage = "%(prog)s FILE [options]"
        configure = partial(_configure_algorithm, name)
        algorithms.add_parser(name, help=text, description=text, usage=usage, configure=configure)


def _configure_predict(parser: Any) -> None:
    parser.add_argument("model", metavar="MODEL", help="from `fit --save` or `gpucluster.save`")
    text = "for a model that was fitted in Python without names: its columns, in order"
    parser.add_argument("--columns", action="append", default=[], metavar="A,B", help=text)
    _add_output_arguments(parser)
    _add_input_arguments(parser)
    _add_common_arguments(parser, seed=False)
    parser.set_defaults(
        run_command=_make_lazy_command("predict"), categorical=[], exclude=[], lat=None, lon=None
    )


def _configure_score(parser: Any) -> None:
    add = parser.add_argument
    add("--labels", required=True, metavar="COLUMN", help="each row's cluster")
    add("--truth", metavar="COLUMN", help="each row's known class, to compare with")
    add("--noise", default="-1", metavar="LABEL", help="the label of noise (default: -1)")
    add("--metric", metavar="NAME", help="of the silhouette (default: euclidean)")
    _add_column_arguments(parser)
    _add_input_arguments(parser)
    _add_common_arguments(parser)
    parser.set_defaults(run_command=_make_lazy_command("score"))


def _configure_choose_k(parser: Any) -> None:
    add = parser.add_argument
    parse_count = partial(_parse_integer, 1)
    add("--min-k", type=parse_count, default=2, metavar="N", help="the minimum k (default: 2)")
    add("--max-k", type=parse_count, metavar="N", help="the maximum k (default: --min-k + 8)")
    text = f"one of {', '.join(_CHOOSE_K_ALGORITHMS)} (default: kmeans)"
    add("--algorithm", choices=_CHOOSE_K_ALGORITHMS, default="kmeans", metavar="NAME", help=text)
    text = f"one of {', '.join(_CHOOSE_K_METRICS)} (default: euclidean; agglomerative then uses "
    text += "Ward's linkage, and otherwise average linkage)"
    settings: dict[str, Any] = {"dest": f"{PARAMETER_PREFIX}metric", "default": argparse.SUPPRESS}
    add("--metric", choices=_CHOOSE_K_METRICS, metavar="NAME", help=text, **settings)
    _add_output_arguments(parser, "the scores over k")
    _add_column_arguments(parser)
    _add_input_arguments(parser)
    _add_common_arguments(parser)
    parser.set_defaults(run_command=_make_lazy_command("choose_k"))


def _configure_quantize(parser: Any) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a still image (PNG, JPEG, TIFF, WebP...) or audio (WAV...)")
    text = "the maximum number of colors or audio levels (default: 256)"
    add("-k", "--n-clusters", type=int, default=256, metavar="N", help=text)
    add("-o", "--output", required=True, metavar="OUT", help=".png for an image, .wav for audio")
    text = "keep translucent pixels' alpha exactly, even if no palette can then hold the image"
    add("--exact-alpha", action="store_true", help=text)
    _add_common_arguments(parser)
    parser.set_defaults(run_command=_make_lazy_command("quantize"))


def _configure_demo(parser: Any) -> None:
    parser.add_argument("-k", "--n-clusters", type=int, default=64, metavar="K", help="default: 64")
    _add_device_argument(parser)
    parser.set_defaults(run_command=_make_lazy_command("demo"))


def _configure_selftest(parser: Any) -> None:
    _add_common_arguments(parser, seed=False)
    parser.set_defaults(run_command=_make_lazy_command("selftest"))


def _configure_info(parser: Any) -> None:
    _add_device_argument(parser)
    parser.set_defaults(run_command=_make_lazy_command("info"))


_COMMANDS = {
    "fit": (_configure_fit, "cluster the rows of a table"),
    "predict": (_configure_predict, "label new rows with a saved model"),
    "score": (_configure_score, "score the labels in a table"),
    "choose-k": (_configure_choose_k, "suggest a number of clusters"),
    "quantize": (_configure_quantize, "reduce an image to k colors, or audio to k levels"),
    "demo": (_configure_demo, "cluster the pixels of two photographs"),
    "info": (_configure_info, "show the device, and why CUDA is unavailable if it is"),
    "selftest": (_configure_selftest, "check the GPU's results against the CPU's, and time both"),
}


def parse_arguments(arguments: Any) -> argparse.Namespace:
    parser = _LazyParser(
        prog="gpucluster", description="Exact, fast clustering on NVIDIA GPUs and laptops."
    )
    parser.add_argument("--version", action="version", version=f"gpucluster {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (configure, text) in _COMMANDS.items():
        commands.add_parser(name, help=text, description=text, configure=configure)
    options = parser.parse_args(arguments)
    if hasattr(options, "lat") and (options.lat, options.lon) != (None, None):
        if None in (options.lat, options.lon):
            parser.error("--lat and --lon must be given together")
        for flag in "columns", "categorical", "scale":
            if getattr(options, flag):
                parser.error(f"--{flag} cannot be used with --lat and --lon")
    return options
