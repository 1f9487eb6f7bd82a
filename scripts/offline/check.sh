#!/bin/bash
# A pack's one command: selftest, compute-sanitizer, the layout test and the benchmarks beside
# PyTorch. Each stage has a time limit of at most five minutes.
#
# usage: check [cuda|cpu] [STAGE...]
# Logs go to $OUT (default: ./lockstep-check). $PYTHON has PyTorch.
# shellcheck disable=SC2317 # the stages are called through timeout
set -uo pipefail

pack=$(cd "$(dirname "$0")" && pwd)
export device=${1:-cuda}
stages="selftest layouts full-size benchmark benchmark-bf16 memcheck racecheck synccheck"
chosen=("${@:2}")
for word in "${chosen[@]}"; do
  [[ " $stages " == *" $word "* ]] || device=
done
if [[ $device != cuda && $device != cpu ]]; then
  echo "usage: check [cuda|cpu] [STAGE...], with stages from: $stages" >&2
  exit 2
fi
export OUT=${OUT:-$PWD/lockstep-check}
export PYTHON=${PYTHON:-python3}
export PATH=$pack/bin:$PATH:/usr/local/cuda/bin
runs=$(mktemp -d)
export pack runs
trap 'rm -rf "$runs"' EXIT
mkdir -p "$OUT"

# On many machines the only cuDNN and NCCL are those that came with PyTorch.
if wheels=$("$PYTHON" -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null); then
  while read -r wheel; do
    for folder in "$wheel"/*/lib; do
      export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
    done
  done <<<"$wheels"
fi

gpus=0
if [[ $device == cuda ]]; then
  gpus=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU')
fi
export gpus

selftest() {
  lockstep selftest --device "$device"
  mpirun -np 2 lockstep selftest --device "$device" --transport mpi
  if ((gpus > 1)); then
    mpirun -np "$gpus" lockstep selftest --device "$device"
  fi
}

# NVIDIA's libraries probe with calls that may fail, and lockstep checks each of its own.
sanitize() {
  compute-sanitizer --target-processes all --error-exitcode 1 --report-api-errors no "$@" \
    lockstep selftest --device cuda --transport mpi
}

layouts() {
  train() {
    local run=$1 ranks=$2
    shift 2
    mpirun -np "$ranks" lockstep train --out "$runs/$run" --device "$device" --model cnn \
      --data synthetic --synthetic-samples 1000 --batch 128 --grain 16 --dropout 0.25 \
      --momentum 0.9 --lr 0.01 --steps 40 "$@"
  }
  train one 1 --micro-batch 16
  train wide 1
  train shared 3 --transport mpi --stop-at-step 13
  train shared 2 --transport mpi --micro-batch 32
  if ((gpus > 1)); then
    train nccl "$gpus"
  fi
  for run in "$runs"/*; do
    lockstep diff "$runs/one" "$run"
  done
}

# cuBLAS and cuDNN choose kernels by shape, so small cases say little about these.
full_size() {
  repeats() {
    local recipe=$pack/jobs/gpu/$1.ini grain=$2 run=$runs/full-size
    shift 2
    set -- "$recipe" --device cuda --steps 3 --grain "$grain" "$@"
    lockstep train "$@" --out "$run/alone" --micro-batch "$grain"
    lockstep train "$@" --out "$run/together"
    lockstep diff "$run/alone" "$run/together"
    rm -r "$run"
  }
  for precision in bf16 tf32 fp32; do
    repeats resnet50 32 --precision "$precision"
  done
  repeats resnet50 32 --model mobilenet_v1
  repeats gpt2 8
}

benchmark() {
  "$PYTHON" "$pack/scripts/bench/benchmark.py" --device "$device" --lockstep "$pack/bin/lockstep" \
    --rounds 3 --seconds 1 "$@"
}

export -f selftest sanitize layouts full_size benchmark
failed=0

stage() {
  local name=$1 seconds=$2 start=$SECONDS verdict=passed
  shift 2
  [[ " ${chosen[*]:-$stages} " == *" $name "* ]] || return 0
  timeout -k 3 "$seconds" bash -ec '"$@"' stage "$@" >"$OUT/$name.log" 2>&1 </dev/null
  case $? in
    0) ;;
    124) verdict="FAILED: out of time" ;;
    *) verdict=FAILED ;;
  esac
  echo "$name: $verdict after $((SECONDS - start)) s"
  if [[ $verdict != passed ]]; then
    failed=1
  fi
  if [[ $verdict != passed || $name == benchmark* ]]; then
    tail -n 20 "$OUT/$name.log"
  fi
}

stage selftest 200 selftest
stage layouts 80 layouts
if [[ $device == cuda ]]; then
  stage full-size 300 full_size
fi
if "$PYTHON" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null; then
  stage benchmark 300 benchmark
  if [[ $device == cuda ]]; then
    stage benchmark-bf16 300 benchmark "$pack"/jobs/gpu/*.ini
  fi
else
  echo "benchmark: SKIPPED, since $PYTHON has no PyTorch"
fi
if [[ $device == cuda ]] && command -v compute-sanitizer >/dev/null; then
  stage memcheck 300 sanitize --tool memcheck
  stage racecheck 300 sanitize --tool racecheck --kernel-name kns=lockstep
  stage synccheck 200 sanitize --tool synccheck --kernel-name kns=lockstep
else
  echo "compute-sanitizer: SKIPPED, since it needs a GPU and has to be on the PATH"
fi
echo "the logs are in $OUT"
exit "$failed"
