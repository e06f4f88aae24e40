#!/usr/bin/env bash
# From a checkout on a shared file system, after `make setup`:
#
#   sbatch cluster/slurm.sh /shared/photos /shared/runs
#
# The first group of nodes trains, and the second reads. Ray listens on the cluster's own
# network, and admits only this job's token.
#SBATCH --job-name=raydl
#SBATCH --time=01:00:00
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=8 --gpus-per-node=1
#SBATCH hetjob
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=16
set -euo pipefail

data=${1:?give an image folder that every node can read}
storage=${2:?give a folder for checkpoints that every node can write to}

export PATH="$PWD/.venv/bin:$PATH" PYTHONPATH="$PWD"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
port=$((20000 + SLURM_JOB_ID % 10000))
address="$(hostname):$port"

# The head trains nothing, so it runs here, beside the first GPU node's own Ray. Slurm ends all.
ray start --block --head --port="$port" --num-cpus=0 --num-gpus=0 --include-dashboard=false \
  --min-worker-port=0 --max-worker-port=0 &
for _ in $(seq 60); do
  ray health-check --address="$address" 2>/dev/null && break
  sleep 2
done
ray health-check --address="$address"

# In some versions, from 22.05 on, srun does not inherit --cpus-per-task and takes one core.
srun --het-group=0 --cpus-per-task=8 \
  ray start --block --address="$address" --num-cpus=8 --num-gpus=1 &
srun --het-group=1 --cpus-per-task=16 \
  ray start --block --address="$address" --num-cpus=16 --num-gpus=0 --resources='{"reader": 16}' &

RAY_ADDRESS=$address python -m examples.multi_node \
  --data "$data" --storage "$storage" --gpu --workers 2 --readers 16
