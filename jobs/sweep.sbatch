#!/bin/bash
# Trains one run for each learning rate, as an array whose tasks each requeue themselves.
#
#   sbatch sweep.sbatch recipe.ini --out runs/sweep
#   sbatch --gpus-per-node=1 sweep.sbatch recipe.ini --out runs/sweep
#
# The arguments go to `lockstep train`, and each run gets a folder lr-RATE inside --out.
# The program is $LOCKSTEP, or lockstep on the PATH. Keep --array in step with `rates`.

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

rates=(0.0003 0.001 0.003 0.01)
rate=${rates[SLURM_ARRAY_TASK_ID]}

out=runs/sweep
previous=
for word in "$@"; do
  [[ $previous == --out ]] && out=$word
  [[ $word == --out=* ]] && out=${word#--out=}
  previous=$word
done

# One task's $SLURM_JOB_ID also names the whole array, so add the task id.
job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# srun's own exit code does not say why the ranks ended, so rank 0 writes its code to this file.
LOCKSTEP_STATUS_FILE=$(mktemp) || exit 1
export LOCKSTEP_STATUS_FILE
trap 'rm -f "$LOCKSTEP_STATUS_FILE"' EXIT
# scancel and preemption send TERM. The script must survive it, so that the ranks can save.
trap : TERM

srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  "${LOCKSTEP:-lockstep}" train "$@" --lr "$rate" --out "$out/lr-$rate"

read -r status < "$LOCKSTEP_STATUS_FILE" || status=1

# 75 means stopped with a good checkpoint. A cancelled job also exits 75, but is no longer RUNNING.
if [[ $status == 75 && $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
  scontrol requeue "$job"
fi
exit "$status"
