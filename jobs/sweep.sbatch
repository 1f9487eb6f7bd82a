#!/bin/bash
# Trains one run for each combination of some options' values, as an array whose tasks each requeue
# themselves.
#
#   sbatch --array=0-5 sweep.sbatch recipe.ini --out runs/sweep \
#     --sweep lr 0.001 0.003 0.01 --sweep augment none pad-crop,flip
#   lockstep compare runs/sweep/*
#
# A --sweep names an option, and its values reach to the next word that starts with --. Without any,
# four learning rates are tried. The other arguments go to `lockstep train`. Each run gets a folder
# inside --out, such as lr-0.001_augment-none. The program is $LOCKSTEP, or lockstep on the PATH.

#SBATCH --job-name=lockstep-sweep
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
# module load openmpi cuda hdf5

refuse() {
  echo "sweep.sbatch: $1" >&2
  exit 2
}

is_stated=false
for word in "$@"; do
  [[ $word == --sweep ]] && is_stated=true
done
$is_stated || set -- "$@" --sweep lr 0.0003 0.001 0.003 0.01

# The task's number picks the values, and the first option's changes fastest.
out=runs/sweep
arguments=()
chosen=()
swept=' '
name=
runs=1
while (($# > 0)); do
  case $1 in
    --out=*) out=${1#--out=} ;;
    --out)
      out=${2:-}
      shift
      ;;
    --sweep)
      option=${2:-}
      option=${option#--}
      values=()
      shift
      while (($# > 1)) && [[ $2 != --* ]]; do
        values+=("$2")
        shift
      done
      ((${#values[@]} > 0)) || refuse "--sweep $option has no values; write --sweep lr 0.01 0.1"
      value=${values[SLURM_ARRAY_TASK_ID / runs % ${#values[@]}]}
      ((runs *= ${#values[@]}))
      [[ $swept != *" $option "* ]] || refuse "--sweep $option is there twice; list its values once"
      swept+="$option "
      chosen+=("--$option=$value")
      value=${value//%/%25}
      name+=${name:+_}$option-${value//\//%2F}
      ;;
    *) arguments+=("$1") ;;
  esac
  shift
done

# An array that lies within the sweep and starts later, or has one task, repeats some runs on purpose.
if $is_stated && ((SLURM_ARRAY_TASK_MIN == 0 ? SLURM_ARRAY_TASK_MAX > 0 && SLURM_ARRAY_TASK_MAX + 1 < runs :
  SLURM_ARRAY_TASK_MAX >= runs)); then
  refuse "the sweep has $runs runs; submit it with sbatch --array=0-$((runs - 1))"
fi
((SLURM_ARRAY_TASK_ID < runs)) || exit 0

# One task's $SLURM_JOB_ID also names the whole array, so add the task id.
job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# srun's own exit code does not say why the ranks ended, so rank 0 writes its code to this file.
LOCKSTEP_STATUS_FILE=$(mktemp) || exit 1
export LOCKSTEP_STATUS_FILE
trap 'rm -f "$LOCKSTEP_STATUS_FILE"' EXIT
# scancel and preemption send TERM. The script must survive it, so that the ranks can save.
trap : TERM

srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  "${LOCKSTEP:-lockstep}" train "${arguments[@]}" "${chosen[@]}" --out "$out/$name"

{ read -r status || status=1; read -r faulty_nodes; } < "$LOCKSTEP_STATUS_FILE"

# 75 means stopped with a good checkpoint, and 76 that a spot check found a faulty node. A cancelled
# job also exits 75, but is no longer RUNNING.
if [[ $status == 7[56] && $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
  excluded=$(squeue --noheader --jobs="$job" --format=%x)
  # Only a pending job can exclude a node, so the last command must outlive the requeue's TERM.
  trap '' TERM
  scontrol requeue "$job"
  if [[ $status == 76 ]]; then
    scontrol update JobId="$job" ExcNodeList="${excluded:+$excluded,}$faulty_nodes"
  fi
fi
exit "$status"
