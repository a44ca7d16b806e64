#!/usr/bin/env bash
# Usage: install_check.sh PYTHON [TORCH_VERSION]
# Installs a wheel (built from the sdist) and the committed tree's git URL outside the checkout, and runs the
# main job with each. Dependencies are borrowed from PYTHON or, given a version of torch, installed afresh.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

main_job() (
    export PATH=$work/env/bin:$PATH
    mkdir "$1" && cd "$1"
    python -c 'import sys, torch, fast_trainer._native as m; assert m.__file__.startswith(sys.prefix); print(torch.__version__)'
    fast-trainer import synthetic:tiny --out data > /dev/null
    fast-trainer train data --out run --epochs 2 --no-progress "${@:2}"
    fast-trainer predict run --out predictions.csv
    fast-trainer report run --out report.html
)

git clone --quiet "$checkout" source
"$python" -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
"$python" -m venv env
if [ $# -gt 1 ]; then
    env/bin/python -m pip install --quiet --no-compile "torch==$2" dist/*.whl
else
    site_packages "$python" > "$(site_packages env/bin/python)/dependencies.pth"
    env/bin/python -m pip install --quiet --ignore-installed --no-deps dist/*.whl
fi
main_job from-wheel
env/bin/python -m pip install --quiet --force-reinstall --no-deps "git+file://$checkout"
main_job from-git --nproc 2 --memory-budget 64MiB
