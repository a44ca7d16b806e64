"""Builds the C++ core. It needs neither torch nor any particular CPU."""

import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup

NANOBIND = Path(nanobind.include_dir()).parent
CORE = Path("csrc")

compile_args = ["-std=c++20", "-O3", "-g0", "-fvisibility=hidden", "-fno-strict-aliasing", "-pthread"]
if sys.platform == "darwin":
    compile_args.append("-mmacosx-version-min=11.0")

setup(
    ext_modules=[
        Extension(
            "fast_trainer._native",
            sources=sorted(str(path) for path in CORE.rglob("*.cpp") if "tests" not in path.parts),
            depends=sorted(str(path) for path in CORE.rglob("*.h")),
            include_dirs=[
                str(CORE),
                str(NANOBIND / "include"),
                str(NANOBIND / "src"),
                str(NANOBIND / "ext" / "robin_map" / "include"),
            ],
            define_macros=[("NDEBUG", None), ("NB_COMPACT_ASSERTIONS", None)],
            extra_compile_args=compile_args,
            extra_link_args=["-pthread"],
            language="c++",
        )
    ]
)
