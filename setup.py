"""Builds the C++ core, and the CUDA kernels where nvcc is on the PATH. Neither needs torch or any particular CPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NANOBIND = Path(nanobind.include_dir()).parent
CORE = Path("csrc")
HEADERS = sorted(str(path) for path in CORE.rglob("*.h"))

compile_args = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-ffp-contract=fast",
    "-pthread",
]
if sys.platform == "darwin":
    compile_args.append("-mmacosx-version-min=11.0")

native = Extension(
    "fast_trainer._native",
    sources=sorted(str(path) for path in CORE.rglob("*.cpp") if "tests" not in path.parts),
    depends=HEADERS,
    include_dirs=[
        str(CORE),
        str(NANOBIND / "include"),
        str(NANOBIND / "src"),
        str(NANOBIND / "ext" / "robin_map" / "include"),
    ],
    define_macros=[("NDEBUG", None), ("NB_COMPACT_ASSERTIONS", None)],
    extra_compile_args=compile_args,
    extra_link_args=["-pthread"],
    libraries=["dl"],
    language="c++",
)
# Optional: an nvcc that rejects this machine's compiler must not cost the rest.
cuda = Extension("fast_trainer._cuda", sources=[str(CORE / "cuda" / "module.cu")], depends=HEADERS, optional=True)


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if extension.name == cuda.name:
            return self._build_with_nvcc(extension)
        one_by_one = self.compiler.compile

        def side_by_side(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                return [objects[0] for objects in pool.map(lambda source: one_by_one([source], **options), sources)]

        self.compiler.compile = side_by_side
        super().build_extension(extension)

    def _build_with_nvcc(self, extension: Extension) -> None:
        """nvcc links too, since only it knows where its static runtime lies."""
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        flags = [
            "-std=c++20",
            "-O3",
            "-arch=all-major",
            "--threads=0",
            "-shared",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
        ]
        includes = [f"-I{CORE}", f"-I{sysconfig.get_path('include')}"]
        if subprocess.run(["nvcc", *flags, *includes, *extension.sources, "-o", target]).returncode:
            raise CompileError("nvcc failed, so --sampler cuda will not be available")


setup(ext_modules=[native, cuda] if shutil.which("nvcc") else [native], cmdclass={"build_ext": Build})
