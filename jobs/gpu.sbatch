#!/bin/bash
# Trains with one rank for each GPU, and requeues itself until the run is finished.
#
#   sbatch gpu.sbatch recipe.ini --out runs/first
#   sbatch --nodes=8 --time=12:00:00 gpu.sbatch recipe.ini --out runs/first
#
# The arguments go to `lockstep train`. The program is $LOCKSTEP, or lockstep on the PATH.
# Size the job with --nodes, and keep --ntasks-per-node equal to --gpus-per-node.

#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
# module load openmpi cuda hdf5

# In a job array, one task's $SLURM_JOB_ID also names the whole array, so add the task id.
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# srun's own exit code does not say why the ranks ended, so rank 0 writes its code to this file.
LOCKSTEP_STATUS_FILE=$(mktemp) || exit 1
export LOCKSTEP_STATUS_FILE
trap 'rm -f "$LOCKSTEP_STATUS_FILE"' EXIT
# scancel and preemption send TERM. The script must survive it, so that the ranks can save.
trap : TERM

# $SLURM_NTASKS dates from the submission, and is wrong once the job is requeued on other nodes.
ranks=$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))
srun --mpi=pmix --kill-on-bad-exit=1 --ntasks="$ranks" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  "${LOCKSTEP:-lockstep}" train "$@"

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
