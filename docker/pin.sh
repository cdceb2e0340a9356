#!/bin/sh
# Pins the image's requirements with uv. Keeps compatible pins, unless --upgrade is given.
set -eu
cd "$(dirname "$0")/.."
pin() {
    uv pip compile --quiet --python-version 3.11 --python-platform x86_64-manylinux_2_36 \
        --no-annotate --custom-compile-command "sh docker/pin.sh" pyproject.toml docker/build.in "$@"
}
pin "$@" -o docker/requirements-cpu.txt
pin "$@" --extra cuda12 -c docker/requirements-cpu.txt -o docker/requirements-cuda.txt
