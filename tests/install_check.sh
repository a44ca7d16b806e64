#!/usr/bin/env bash
# Installs a wheel (built from the sdist) and the committed tree's git URL outside the
# checkout, and trains with each. Dependencies are borrowed from the given interpreter.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

install_and_train() {
    "$python" -m venv "$1"
    site_packages "$python" > "$(site_packages "$1/bin/python")/dependencies.pth"
    "$1/bin/python" -m pip install --quiet --ignore-installed --no-deps "$2"
    "$1/bin/python" -c 'import sys, fast_trainer._native as m; assert m.__file__.startswith(sys.prefix)'
    "$1/bin/fast-trainer" import synthetic:tiny --out "$1/data" > /dev/null
    "$1/bin/fast-trainer" train "$1/data" --out "$1/run" --epochs 2 --no-progress
}

git clone --quiet "$checkout" source
"$python" -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
install_and_train from-wheel dist/*.whl
install_and_train from-git "git+file://$checkout"
