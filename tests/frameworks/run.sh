#!/usr/bin/env bash
# Proves exports in the real frameworks, each installed in an environment of its own.
# usage: tests/frameworks/run.sh [detectron2] [mmdet] [ultralytics]
# PYTHON is an interpreter with selfsup. WEIGHTS may name a ResNet-50 to use instead of a random one.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
[ $# -gt 0 ] || set -- detectron2 mmdet ultralytics
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Ultralytics is AGPL. Its environment sees selfsup's packages, but never the reverse.
prove_ultralytics() {
    local environment=$root/.venv-ultralytics
    local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    if [ ! -e "$environment/.complete" ]; then
        "$python" -m venv "$environment"
        echo "import site; site.addsitedir('$("$python" -c "$packages")')" \
            >"$("$environment/bin/python" -c "$packages")/selfsup.pth"
        "$environment/bin/pip" install --quiet ultralytics
        touch "$environment/.complete"
    fi
    mkdir "$work/ultralytics"
    (cd "$work/ultralytics" && "$environment/bin/python" -W ignore "$here/prove_ultralytics.py")
}

for framework in "$@"; do
    case $framework in
        detectron2) packages=('detectron2=0.6=cpu*') ;;
        mmdet) packages=('mmdet=3.3' 'mmcv=2.1=cpu*') ;;
        ultralytics) prove_ultralytics; continue ;;
        *) echo "error: unknown framework '$framework'. See the usage in $0." >&2; exit 2 ;;
    esac
    environment=$root/.venv-$framework
    if [ ! -e "$environment/.complete" ]; then
        command -v micromamba >/dev/null || {
            echo "error: micromamba is needed to install $framework." >&2
            exit 1
        }
        micromamba create --yes --quiet --prefix "$environment" \
            --override-channels --channel conda-forge "${packages[@]}"
        touch "$environment/.complete"
    fi
    "$python" "$here/prepare.py" "$framework" "$work/$framework" ${WEIGHTS:+--weights "$WEIGHTS"}
    (cd "$work/$framework" && "$environment/bin/python" -s -W ignore "$here/prove_$framework.py")
done
