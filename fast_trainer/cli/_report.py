"""Write one HTML page about runs or sweeps: curves, times, traffic and the bottleneck."""

import argparse
from pathlib import Path

from fast_trainer.cli._printing import print_rows
from fast_trainer.core._files import check_file_target, write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="the folder of a run or of a sweep")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the .html file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a page that is already there")


def run(arguments: argparse.Namespace) -> None:
    from fast_trainer.report._page import page
    from fast_trainer.report._results import read_all

    check_file_target(arguments.out, (".html", ".htm"), arguments.overwrite)
    write_text(arguments.out, page(*read_all(arguments.runs)))
    print_rows([("wrote", str(arguments.out))])
