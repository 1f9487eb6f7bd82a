#!/bin/bash
# demo.sh LOCKSTEP FOLDER : trains on two ranks, then shows that another layout gives the same bits.
set -euo pipefail

lockstep=$1
runs=$2
recipe=("$(dirname "$0")/../jobs/recipes/fashion-mnist.ini")

if [ ! -d "${FASHION_MNIST:=/usr/share/datasets/fashion-mnist}" ]; then
  echo "Fashion-MNIST (Debian's dataset-fashion-mnist) is not installed: using synthetic data."
  recipe+=(--data synthetic --val-data synthetic --mean 0 --std 1)
else
  recipe+=(--data "$FASHION_MNIST/train-images-idx3-ubyte.gz")
  recipe+=(--val-data "$FASHION_MNIST/t10k-images-idx3-ubyte.gz")
fi
# Two ranks cannot share a GPU under NCCL, and a demo should need no more than a laptop has.
recipe+=(--device cpu)

# One machine, with any number of cores, and perhaps a container in which we are root.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
export OMPI_MCA_btl_vader_single_copy_mechanism=none

on_ranks() {
  mpirun --oversubscribe --bind-to none -np "$1" "$lockstep" train "${recipe[@]}" "${@:2}"
}

# Leaves out the lines that the first run has shown already.
news() {
  grep -vE '^(data|model|batch|length|rate|decay|device|rank|validation|step|warning: .* share) '
}

# A new folder each time: the runs of an earlier demo may have been trained further.
mkdir -p "$runs"
runs=$(mktemp -d "$runs/XXXX")

printf '\n== Training on 2 ranks\n'
on_ranks 2 --out "$runs/full"

short=(--steps 60 --dropout 0.25 --val-data '')
printf '\n== A short run with dropout on 1 rank, in one go\n'
on_ranks 1 "${short[@]}" --out "$runs/one-rank" 2>&1 | news

printf '\n== The same recipe on 3 ranks, stopped, and resumed on 2 with gradient accumulation\n'
on_ranks 3 "${short[@]}" --out "$runs/restarted" --stop-at-step 25 2>&1 | news
on_ranks 2 "${short[@]}" --out "$runs/restarted" --micro-batch 16 2>&1 | news

printf '\n== lockstep diff %s %s\n' "$runs/one-rank" "$runs/restarted"
"$lockstep" diff "$runs/one-rank" "$runs/restarted"
