#!/usr/bin/env bash
# Usage: _launch.sh SCRIPT PROCESSES [arguments]. Reads NNODES, NODE_RANK, MASTER_ADDR and PORT, as mmseg does.
set -euo pipefail
exec python -m torch.distributed.run --nproc-per-node "$2" \
    --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    -- "$(dirname "$0")/$1" "${@:3}" --launcher pytorch
