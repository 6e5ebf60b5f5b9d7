#!/bin/bash
#SBATCH --job-name=privacy-audit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4

# Every node must see this folder.
export PANDORA_AUDIT_CACHE="$PWD/.privacy-cache"
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=4 --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$first_node:29500" -m pandora_audit run --report=privacy-report
