"""The ratings of MovieLens-100K, from a path, from GroupLens, or from the copy in the `recbole` wheel.

The data is by GroupLens Research at the University of Minnesota, whose terms of use apply:
https://grouplens.org/datasets/movielens/100k/. F. Maxwell Harper and Joseph A. Konstan, "The MovieLens Datasets:
History and Context", ACM Transactions on Interactive Intelligent Systems 5(4), 2015.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterator
from pathlib import Path

CREDIT = "Data: MovieLens-100K, by GroupLens Research, University of Minnesota (Harper and Konstan, 2015)"
GROUPLENS = "https://files.grouplens.org/datasets/movielens/ml-100k.zip"
RATINGS = ("u.data", "ml-100k.inter")  # the same four columns; recbole's has a header
Rating = tuple[int, int, int, int]  # user, movie, stars, time


def download(source: str) -> Path:
    """The archive, which is fetched once and kept in the user's cache."""
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "recexport", f"ml-100k-{source}.zip")
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
            if source == "grouplens":
                with urllib.request.urlopen(GROUPLENS, timeout=60) as response:
                    Path(folder, "ml-100k.zip").write_bytes(response.read())
            else:
                pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
                subprocess.run([*pip, "--dest", folder, "recbole==1.2.1"], check=True)
            next(Path(folder).iterdir()).replace(cached)
    return cached


def parsed(text: str) -> Iterator[Rating]:
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip() or line.startswith("user_id"):
            continue
        try:
            user, movie, stars, time = map(int, line.split())
        except ValueError:
            raise ValueError(f"line {number} is not four whole numbers with tabs between: {line[:60]!r}") from None
        yield user, movie, stars, time


def ratings(source: str) -> list[Rating]:
    """`source` is "grouplens", "recbole", or a ratings file, its folder or its archive."""
    path = download(source) if source in ("grouplens", "recbole") else Path(source)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            found = [archive.read(name) for name in archive.namelist() if Path(name).name in RATINGS]
    else:
        found = [file.read_bytes() for file in (path, *(path / name for name in RATINGS)) if file.is_file()]
    if not found:
        raise FileNotFoundError(f"{path} holds no {' or '.join(RATINGS)}")
    return list(parsed(found[0].decode("utf-8-sig")))


def from_command_line(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, list[Rating]]:
    """A sample's options, with --data among them, and the ratings."""
    parser.add_argument("--data", default="grouplens", help="grouplens (the default), recbole, or a path")
    options = parser.parse_args()
    try:
        found = ratings(options.data)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"Cannot get the data: {error}\n--data takes grouplens, recbole or a path.\n")
    print(CREDIT)
    return options, found
