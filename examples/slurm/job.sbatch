#!/bin/bash
# Runs `orchestrator train` or `sweep` on every node of an allocation. Shortly before the time
# limit the trials write checkpoints and the job requeues itself. See docs/slurm.md.
#
#   source .venv/bin/activate
#   sbatch --nodes=2 --gpus-per-node=4 job.sbatch sweep churn.yaml --out /shared/runs/churn
#
#SBATCH --job-name=orchestrator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# With `B:` only this script gets the signal, so Ray lives on while the checkpoints are written.
#SBATCH --signal=B:USR1@300

set -euo pipefail

CHECKPOINT_SECONDS=${CHECKPOINT_SECONDS:-240} # Less than the time that --signal gives.
MAX_REQUEUES=${MAX_REQUEUES:-20}
START_SECONDS=${START_SECONDS:-300}

say() { echo "job.sbatch: $*" >&2; }
fail() { say "$*"; exit 1; }
end_children() {
    kill $(jobs -pr) 2>/dev/null || true
    wait
}

[[ ${1:-} == train || ${1:-} == sweep ]] ||
    fail "Usage: sbatch job.sbatch train|sweep EXPERIMENT --out DIR [KEY=VALUE ...]"
trap end_children EXIT
trap 'fail "The time limit is near, and Ray is still starting. Ask for more --time."' USR1

# Other jobs may share a node, so this Ray has a token, a folder and ports of its own.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
RAY_TMPDIR=$(mktemp -d /tmp/ray-XXXXXX)
export RAY_AUTH_TOKEN RAY_TMPDIR RAY_AUTH_MODE=token
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-} # Unset, Ray would take other jobs' GPUs.

# Slurm names a node's AMD GPUs in ROCR's variable. Ray raises unless HIP's is set too, which
# counts among those. Nodes may differ, so this runs on each, and then becomes the given command.
with_amd_gpus() {
    export HIP_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-}
    if [[ -n ${ROCR_VISIBLE_DEVICES-} ]]; then
        IFS=, read -ra gpus <<<"$ROCR_VISIBLE_DEVICES"
        HIP_VISIBLE_DEVICES=$(seq -s, 0 $((${#gpus[@]} - 1)))
    fi
    exec "$@"
}
on_node=(bash -c "$(declare -f with_amd_gpus)"'; with_amd_gpus "$@"' bash)

# With these two variables, Lightning would take Slurm's tasks for a trial's ranks.
ray_start=("${on_node[@]}" env -u SLURM_NTASKS -u SLURM_PROCID)
# Ray would size itself by the whole node, and not by the job's share of it.
ray_start+=(ray start --block --disable-usage-stats --num-cpus="$SLURM_CPUS_PER_TASK")
ray_start+=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
if ((${SLURM_MEM_PER_NODE:-0} > 0)); then
    ray_start+=(--object-store-memory=$((SLURM_MEM_PER_NODE * 2 ** 20 * 3 / 10)))
fi

# `ray symmetric-run` would not do: it passes no signal on to its command, and ends with
# `ray stop`, which would also stop the Ray of another job on the same node.
# The head runs here, on the first node. It writes its address to a file once it is up.
say "Starting Ray on $SLURM_JOB_NODELIST. Its logs are in $RAY_TMPDIR on each node."
"${ray_start[@]}" --head --port=0 --include-dashboard=false >/dev/null &
head=$!
until [[ -s $RAY_TMPDIR/ray/ray_current_cluster ]]; do
    kill -0 "$head" 2>/dev/null || fail "Ray's head did not start."
    sleep 0.2
done
address=$(<"$RAY_TMPDIR/ray/ray_current_cluster")

if ((others = SLURM_JOB_NUM_NODES - 1)); then
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --export=ALL \
        --cpus-per-task="$SLURM_CPUS_PER_TASK" "${ray_start[@]}" --address="$address" >/dev/null &
    # A job plans its workers by the nodes that it finds, so all must have joined first.
    wait_for_nodes=("${on_node[@]}" python - "$SLURM_JOB_NUM_NODES" "$START_SECONDS")
    "${wait_for_nodes[@]}" <<'PYTHON' || fail "Ray did not start."
import sys, time, ray

wanted, deadline = int(sys.argv[1]), time.monotonic() + float(sys.argv[2])
ray.init("auto", logging_level="ERROR")
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"Only {joined} of {wanted} nodes have joined.")
    time.sleep(1)
PYTHON
fi

near=0 deadline=
trap 'near=1' USR1
orchestrator "$@" --resume --address "$address" &
driver=$!
while kill -0 "$driver" 2>/dev/null; do
    if ((near)) && [[ -z $deadline ]]; then
        say "The time limit is near. Asking for checkpoints."
        deadline=$((SECONDS + CHECKPOINT_SECONDS))
        kill -TERM "$driver" || true
    elif [[ -n $deadline ]] && ((SECONDS > deadline)); then
        say "Not waiting any longer. The job will go on from its earlier checkpoints."
        kill -KILL "$driver" || true
        break
    fi
    sleep 0.2
done
status=0
wait "$driver" || status=$?

# 143 and 137: ended by our SIGTERM or SIGKILL, and neither finished nor failed.
if ((near && (status == 143 || status == 137))); then
    ((${SLURM_RESTART_COUNT:-0} < MAX_REQUEUES)) ||
        fail "MAX_REQUEUES is $MAX_REQUEUES. Submit the same command again to go on."
    say "Requeueing."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
