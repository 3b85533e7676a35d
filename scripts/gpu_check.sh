#!/usr/bin/env bash
# On a GPU machine, from a bare checkout: verify, the GPU tests and bench. Results go to the directory
# given, or to results/CARD. Needs torch, Triton, CuPy, pytest and pytest-xdist; not zea or hdf5plugin.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

card=$("$python" -c "
import re, sys, torch
torch.cuda.is_available() or sys.exit('error: torch sees no CUDA device')
print(re.sub(r'\W+', '-', torch.cuda.get_device_name()).lower())") || exit
output_directory=${1:-results/$card}
mkdir -p "$output_directory"
exit_status=0

# Every stage runs even if one fails, so that time on the machine is never wasted.
"$python" -m dbrefocus verify --device cuda -o "$output_directory/verify.json" --force || exit_status=1
OMP_NUM_THREADS=2 "$python" -m pytest -q -n 8 --tb=short -p no:cacheprovider -W ignore \
    tests/{kernels/test_reference_agreement.py,engine,realtime,imaging,network} \
    tests/export/test_export.py::test_{half_precision_sampling_matches_fp32,tensorrt_matches_torch_inside_cuda_graph} \
    | tee "$output_directory/tests.txt" || exit_status=1
for parts in frames steps,kernels,paper; do
    "$python" -m dbrefocus bench --device cuda --parts $parts --frames 100 --limit 3 \
        -o "$output_directory/${parts%%,*}.json" --force || exit_status=1
done
exit $exit_status
