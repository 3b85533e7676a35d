#!/usr/bin/env bash
# The paper's own path on a GPU, into the directory given: its network at full size, forward and with
# its gradient; then Algorithm 1 at 1,000 steps, over the ζ sweep. Run it again to resume the sweep.
set -euo pipefail
output_directory=$(realpath "${1:?name an output directory}")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${DEVICE:-cuda}

mkdir -p "$output_directory"
"$python" -m dbrefocus bench --parts paper --limit "${LIMIT:-15}" --device "$device" \
    -o "$output_directory/paper.json" --force
"$python" -m dbrefocus evaluate -o "$output_directory/zeta" --preset "${PRESET:-gpu}" --experiments zeta \
    --device "$device"
