#!/usr/bin/env bash
# Trains the large flow prior in the directory given, on a machine with a GPU and some 16 cores:
# simulates a corpus on the device, trains on it, and scores the weights. Run it again to resume.
set -euo pipefail
output_directory=$(realpath "${1:?name an output directory}")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} cores=${CORES:-13} device=${DEVICE:-cuda} batch=${BATCH:-32}
export OMP_NUM_THREADS=1

mkdir -p "$output_directory"/corpus/{train,validation}
seq 0 $((cores - 1)) | xargs -P "$cores" -I{} "$python" -m dbrefocus simulate \
    -o "$output_directory/part{}" --seed {} --subjects "${SUBJECTS:-24}" --device "$device"
for file in "$output_directory"/part*/{train,validation}/*.hdf5; do
    IFS=/ read -r part split name <<<"${file#"$output_directory"/}"
    ln -sf "$file" "$output_directory/corpus/$split/${part}_$name"
done
"$python" -m dbrefocus train "$output_directory/corpus" -o "$output_directory/run" --preset large --device "$device" \
    --steps "${STEPS:-8000}" --batch "$batch" --micro-batch "$batch" --workers "$cores" --save-every 1000
"$python" -m dbrefocus evaluate -o "$output_directory/scores" --preset "${PRESET:-gpu}" --experiments transmits \
    --methods flower --frames 1 --weights "$output_directory/run/weights.safetensors" --device "$device" --force
