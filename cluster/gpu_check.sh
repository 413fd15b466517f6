#!/bin/bash
# The first thing to run on a real GPU: one card, no Ray, under eight minutes. See --help.
set -euo pipefail

status=0
timeout --foreground --signal=INT --kill-after=15 460 \
    "${PYTHON:-python3}" -u "$(dirname "$0")/gpu_check.py" "$@" || status=$?
if ((status == 124 || status == 137)); then
    echo "Out of time. Compiled kernels are kept, so a second run gets further; more CPU cores help too." >&2
fi
exit "$status"
