#!/bin/sh
# Installed as `gpucluster` and as `python`: runs the program of that name in /opt/venv/bin.
# Each user ID has its own HOME under /cache, since it cannot write to another user's directories.
HOME=/cache/$(id -u)
export HOME NUMBA_CACHE_DIR="${NUMBA_CACHE_DIR:-$HOME/numba}"
mkdir -p -m 700 "$HOME"
exec "/opt/venv/bin/${0##*/}" "$@"
