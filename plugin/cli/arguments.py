"""What the command takes."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from recexport.backends.registry import BACKENDS

FORMATS = {
    "program": "the graph and its weights, for recexport.load",
    "compiled": "the same, tuned for this machine",
    "portable": "for torch.export.load, with torch alone",
    "aoti": "an AOTInductor package, with torch alone",
    "torchscript": "for torch.jit.load, with torch alone",
    "onnx": "for ONNX Runtime",
    "tensorrt": "the plans of the dense part; needs --max-batch",
}
FORMAT_OF_SUFFIX = {".pt": "torchscript", ".ts": "torchscript", ".onnx": "onnx", ".plan": "tensorrt"}

_SOURCE = "module:function or file.py:function, which returns (model, args) or (model, args, kwargs)"
_FILE = "a .pt2, TorchScript or ONNX file that recexport wrote"
_REQUESTS = "a .parquet, .jsonl or .ndjson file, one sample a row"
_TOGETHER = "score the adjacent rows with one value here as one call; repeat it for several columns"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"recexport: error: {message}\nSee `{self.prog} --help`.\n")


def _above_zero(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata  # takes longer than the rest of --help

        print(f"recexport {metadata.version('recexport')}")
        parser.exit()


def _export(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", metavar="SOURCE", help=_SOURCE)
    command.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write")
    suffixes = ", ".join(f"{suffix} is {format}" for suffix, format in FORMAT_OF_SUFFIX.items())
    command.add_argument(
        "-f", "--format", choices=FORMATS, metavar="FORMAT", help=f"by default {suffixes}, and any other a program"
    )
    command.add_argument("--verify", action="store_true", help="compare the written file with the model")
    command.add_argument("--expand-sequences", action="store_true", help="return a variable batch's sequences in full")
    command.add_argument("--on-bad-id", choices=("raise", "skip"), default="raise", help="for an id outside its table")
    tuning = command.add_argument_group("for the formats compiled, aoti and tensorrt")
    tuning.add_argument("--precision", help="fp32 (the default), tf32, fp16, bf16, int16, int8 or auto")
    tuning.add_argument("--calibration", dest="requests", metavar="FILE", help=f"for auto: {_REQUESTS}")
    tuning.add_argument(
        "--max-error", type=_above_zero(float), metavar="E", help="for auto: of each output's spread (default: 0.01)"
    )
    tuning.add_argument("--group-by", action="append", default=[], metavar="COLUMN", help=f"for auto: {_TOGETHER}")
    command.set_defaults(batch=None)
    tuning.add_argument("--dense", help=f"the back end: auto (the default), {', '.join(BACKENDS)}")
    tuning.add_argument("--device", help="by default, where the weights are")
    tuning.add_argument("--max-batch", type=_above_zero(int), metavar="N", help="the largest batch")
    tuning.add_argument("--max-length", type=_above_zero(int), metavar="N", help="the longest padded sequence")
    command.epilog = "formats:\n" + "\n".join(f"  {name:13}{meaning}" for name, meaning in FORMATS.items())


def _inspect(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help=_FILE)
    command.add_argument("--graph", action="store_true", help="also list each call of the graph")
    command.add_argument("--load", action="store_true", help="load a compiled file's code, to say what runs where")


def _verify(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help=_FILE)
    alone = "without it, a .pt2's compiled code is compared with its graph"
    command.add_argument("source", metavar="SOURCE", nargs="?", help=f"{_SOURCE}; {alone}")
    command.add_argument("--tolerance", type=float, metavar="T", help="relative; by default it suits the precision")
    own = command.add_argument_group("to measure the error and each top-k on your own rows, against SOURCE")
    own.add_argument("--requests", metavar="FILE", help=f"{_REQUESTS}; all of it is held in memory")
    batching = own.add_mutually_exclusive_group()
    batching.add_argument("--batch", type=_above_zero(int), metavar="N", help="the rows in one call (default: 256)")
    batching.add_argument("--group-by", action="append", default=[], metavar="COLUMN", help=_TOGETHER)
    own.add_argument(
        "--top-k", type=_above_zero(int), metavar="K", help="the best of each list to compare (default: 20)"
    )
    share = "fail if an output's error is more than this share of its standard deviation"
    own.add_argument("--max-error", type=float, metavar="E", help=share)


def _bench(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help=_FILE)
    also = "with it, batches are like its example, and the model is timed too"
    command.add_argument("source", metavar="SOURCE", nargs="?", help=f"{_SOURCE}; {also}")
    count = _above_zero(int)
    command.add_argument("--batch", type=count, nargs="+", metavar="N", help="default: 1 32 512")
    command.add_argument("--length", type=count, metavar="N", help="ids in each bag, without SOURCE (default: 1)")
    command.add_argument("--threads", type=count, metavar="N", help="default: torch's")
    command.add_argument("--seconds", type=_above_zero(float), default=1.0, metavar="S", help="for each timing")


def _predict(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a .pt2 that recexport wrote")
    command.add_argument("requests", metavar="REQUESTS", help=_REQUESTS)
    written = "the file to write, of any of those kinds; keep it out of a data set's folder"
    command.add_argument("-o", "--output", metavar="FILE", required=True, help=written)
    copied = "columns to copy to the output, such as ids"
    command.add_argument("--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help=copied)
    namesakes = "columns that only share a name with an argument that export fixed"
    command.add_argument("--ignore", nargs="+", action="extend", default=[], metavar="COLUMN", help=namesakes)
    command.add_argument("--group-by", action="append", default=[], metavar="COLUMN", help=_TOGETHER)
    rows = "the most rows in one call of a wholly native file; no answer depends on it (default: 1024)"
    command.add_argument("--batch", type=_above_zero(int), default=1024, metavar="N", help=rows)


def _triton(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a .pt2 that recexport wrote")
    again = "a model that is already there gets a new version"
    command.add_argument("folder", metavar="FOLDER", help=f"the model repository; {again}")
    command.add_argument("--name", help="the model's name; by default the file's stem")
    at_once = "calls that run at once; by default 1"
    command.add_argument("--instances", type=_above_zero(int), metavar="N", help=at_once)
    remote = "install our back end there, and keep it out of the model's folder, as S3, GCS and Azure need"
    command.add_argument("--backend-directory", metavar="DIR", help=remote)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="recexport", description="Export a TorchRec model to a fast artifact, and check the result.")
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_arguments, summary in (
        ("export", _export, "export a model to a file"),
        ("inspect", _inspect, "describe a file's inputs, tables and graph"),
        ("verify", _verify, "compare a file with its model on edge batches, and on your own"),
        ("bench", _bench, "time a file at several batch sizes"),
        ("predict", _predict, "score a Parquet or JSON Lines file"),
        ("triton", _triton, "write a model repository for Triton Inference Server"),
        ("doctor", None, "check that torch, FBGEMM, TorchRec, the native library and TensorRT fit together"),
    ):
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if add_arguments:
            add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.add_argument("-v", "--verbose", action="store_true", help="show tracebacks and the libraries' logs")
    return top
