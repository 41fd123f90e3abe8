#!/usr/bin/env bash
# The GPU tests, compute-sanitizer and the benchmark, in under 8 minutes and with no network.
# Needs torch with CUDA, Triton, pytest, pytest-xdist, pytest-benchmark, rich and matplotlib.
set -uo pipefail
python=${PYTHON:-python3}
results=${RESULTS:-results/gpu-check}
mkdir -p "$results"
export PYTHONUNBUFFERED=1
failed=()

"$python" -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"' || exit
if ! "$python" -c 'import fastdil.kernels' 2>/dev/null; then
  FASTDIL_NO_EXTENSION=1 "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps -e . || exit
fi
pytest=("$python" -m pytest -q --tb=short -p no:benchmark)

# Compiling dominates every part, so what is not timed runs side by side.
"$python" -m bench --suite gpu --compile-only --jobs 6 >"$results/compile.log" 2>&1 &
compiling=$!
OMP_NUM_THREADS=1 timeout 270 "${pytest[@]}" -n 4 tests/replay tests/test_torch_private.py >"$results/replay.log" 2>&1 &
replaying=$!
OMP_NUM_THREADS=1 timeout 270 "${pytest[@]}" -n auto --maxprocesses 11 -k 'triton or test_gpu or test_trial' \
  tests/ops tests/modules tests/kernels/test_{gpu*,other_chips,trial}.py 2>&1 | tee "$results/tests.log" | tail -n 15 || failed+=(tests)

sanitize() {
  # Without torch's caching allocator each buffer is an allocation of its own, so that overruns show.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 70 compute-sanitizer --tool "$1" --error-exitcode 1 \
    "$python" -m tests.kernels.every_kernel >"$results/$1.log" 2>&1
}
if command -v compute-sanitizer >/dev/null; then
  sanitize memcheck &
  checking=$!
  sanitize racecheck || failed+=(racecheck)
  wait $checking || failed+=(memcheck)
  tail -n 2 "$results"/{memcheck,racecheck}.log
else
  echo "compute-sanitizer is not on the PATH: skipped"
fi

wait $replaying || failed+=(replay)
tail -n 15 "$results/replay.log"
wait $compiling
"$python" -m bench --suite gpu --jobs 0 --limit $((440 - SECONDS)) --out "$results/bench.json" \
  2>"$results/bench.log" | tee "$results/bench.txt" || failed+=(benchmark)

echo "Took $SECONDS s. Results are in $results. Failed: ${failed[*]:-nothing}"
[ ${#failed[@]} -eq 0 ]
