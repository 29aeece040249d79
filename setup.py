"""Builds the C library and the back end for Triton with the package. pyproject.toml has everything else."""

import os
import sys
import zlib
from importlib import metadata
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE = Path("ops/native")
FOLDERS = {"recexport": "plugin", "recexport.decomps": "decomps", "recexport.ops": "ops"}


def _installed(distribution: str, name: str) -> Path:
    return next(Path(file.locate()) for file in metadata.files(distribution) or () if file.name == name)


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """ctypes loads it, so its name has no tag of Python's."""
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        """A checkout's libraries serve each environment that it is installed in, and its wheel."""
        built, edited = [SOURCE / f"{name}.so" for name in libraries], max(map(os.path.getmtime, [__file__, *sources]))
        if self.force or not all(path.exists() and path.stat().st_mtime > edited for path in built):
            super().run()
        elif not self.inplace:
            for extension, library in zip(self.extensions, built):
                self._place(library, extension)

    def build_extension(self, extension: Extension) -> None:
        # CMake refuses a build folder that has moved with its checkout.
        folder = Path(self.build_temp, f"native-{zlib.crc32(os.getcwdb())}")
        options = {
            "ZLIB_INCLUDE_DIR": _installed("cmeel-zlib", "zlib.h").parent,
            "ZLIB_LIBRARY": _installed("cmeel-zlib", "libz.dylib" if sys.platform == "darwin" else "libz.so"),
            "CMAKE_SKIP_RPATH": "ON",  # so it runs on the system's zlib, which manylinux promises
            "NLOHMANN_JSON_INCLUDE_DIR": _installed("nlohmann-json", "json.hpp").parent.parent,
        }
        cmake = [sys.executable, "-m", "cmake"]
        self.spawn([*cmake, "-S", str(SOURCE), "-B", str(folder), *(f"-D{name}={at}" for name, at in options.items())])
        self.spawn([*cmake, "--build", str(folder), "--parallel", str(os.cpu_count() or 1)])
        self._place(next(folder.glob(f"{extension.name.rpartition('.')[2]}.*")), extension)

    def _place(self, library: Path, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(library), str(target))


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


sources = [str(path) for pattern in ("CMakeLists.txt", "*/*.cpp", "*/*.h") for path in sorted(SOURCE.glob(pattern))]
libraries = ["librecexport", *["libtriton_recexport"] * (sys.platform == "linux")]
setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{inner}" for name, folder in FOLDERS.items() for inner in find_packages(folder))],
    ext_modules=[Extension(f"recexport.ops.native.{name}", sources) for name in libraries],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPython},
)
