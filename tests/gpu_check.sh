#!/usr/bin/env bash
# Checks fastdil on a GPU, with no network. The arguments choose the parts: see docs/gpu.md.
set -uo pipefail
python=${PYTHON:-python3}
results=${RESULTS:-results/gpu-check}
limit=${LIMIT:-330}     # seconds for the parts that are not timed. All is over after 1.75 times that
device=${DEVICE:-cuda}  # "cpu" rehearses this script
read -ra bench_options <<<"${BENCH_OPTIONS:-}"
all="kernels replay commands sanitizers figures benchmark"
read -ra parts <<<"${*:-$all}"
for part in "${parts[@]}"; do
  [[ " $all " == *" $part "* ]] || { echo "There is no part '$part'. The parts are: $all" >&2; exit 2; }
done
export PYTHONUNBUFFERED=1
[ "$device" = cuda ] || export TRITON_INTERPRET=1

"$python" - "$device" <<'PYTHON' || exit
import sys
from importlib.util import find_spec

needed = "torch triton numpy scipy pytest xdist pytest_benchmark hypothesis rich matplotlib".split()
if missing := [name for name in needed if find_spec(name) is None]:
    sys.exit(f"{sys.executable} lacks these modules: {', '.join(missing)}")
import torch

if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("torch sees no GPU")
PYTHON
if ! "$python" -c 'import fastdil.kernels' 2>/dev/null; then
  FASTDIL_NO_EXTENSION=1 "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps -e . || exit
fi
mkdir -p "$results"

# Every command stops by the deadline, so that no `wait` can hang.
by_deadline() { timeout --kill-after 5 $((deadline > SECONDS ? deadline - SECONDS : 1)) "$@"; }
pytest() { OMP_NUM_THREADS=1 by_deadline "$python" -m pytest -q --tb=short -p no:benchmark -n auto "$@"; }
bench() { by_deadline "$python" -m bench --suite gpu --device "$device" "$@" "${bench_options[@]}"; }

kernels() {
  pytest --maxprocesses 9 -k 'triton or test_gpu or test_trial' tests/test_{trial,freezing}.py \
    tests/kernels/test_{gpu*,other_chips}.py tests/{ops,modules,asformer}
}
replay() {
  # The C++ extension need not be built here.
  pytest --maxprocesses 2 -k 'not cpu- and not test_replayed_runs' tests/replay tests/test_torch_private.py
}
commands() { pytest --maxprocesses 2 tests/replay/test_replayed_runs.py; }
sanitizers() {
  command -v compute-sanitizer || { echo "compute-sanitizer is not on the PATH: skipped"; return; }
  by_deadline "$python" -m tests.kernels.every_kernel || return  # compiles them, which is slow under a sanitizer
  for tool in memcheck racecheck; do
    # Without torch's caching allocator each buffer is an allocation of its own, so that overruns show.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 by_deadline compute-sanitizer --tool $tool --error-exitcode 1 \
      "$python" -m tests.kernels.every_kernel || return
  done
}
timed() { bench --jobs 0 --out "$results/bench.json" --limit $((deadline - SECONDS - 30)) "$@"; }
figures() { timed --case 'ms-tcn++/*/6000' 'ms-tcn++/*/changing'; }
benchmark() { timed --resume; }

failed=()
report() {
  echo "== $1 ($results/$1.log)"
  tail -n "$3" "$results/$1.log"
  case $2 in 0) ;; 124 | 137) failed+=("$1 (out of time)") ;; *) failed+=("$1") ;; esac
}
chosen() { [[ " ${parts[*]} " == *" $1 "* ]]; }

# Compiling takes most of the time, so all that is not timed runs side by side.
deadline=$limit
declare -A running
for part in kernels replay commands sanitizers; do
  if chosen $part; then
    $part >"$results/$part.log" 2>&1 &
    running[$part]=$!
  fi
done
{
  chosen figures && bench --compile-only --jobs 4 --case 'ms-tcn++/*/6000' 'ms-tcn++/*/changing'
  chosen benchmark && bench --compile-only --jobs 4
} >"$results/compile.log" 2>&1
for part in "${!running[@]}"; do
  wait "${running[$part]}"
  report "$part" $? 12
done

deadline=$((limit * 7 / 4))
for part in figures benchmark; do
  if chosen $part; then
    $part >"$results/$part.log" 2>&1
    report $part $? 40
  fi
done

echo "Took $SECONDS s. Failed: ${failed[*]:-nothing}"
[ ${#failed[@]} -eq 0 ]
