#!/bin/bash
# Install NDIF, then run the remote tests in a network namespace that has only loopback.
# Needs Linux, micromamba, iproute2, and root or unprivileged user namespaces.
set -euo pipefail
cd "$(dirname "$0")/../.."

bash tests/remote/install.sh
.venv/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M --include '*.json' --include '*.txt' --include 'model.safetensors'
rm -rf build/lib build/wheel
.venv/bin/python -m build --wheel --outdir build/wheel --quiet --quiet
export HF_HUB_OFFLINE=1

# When pytest ends, its process namespace takes every server process with it.
user=$([ "$(id -u)" = 0 ] || echo --map-root-user)
exec unshare $user --net --uts --pid --fork --kill-child --mount-proc bash -c \
  'ip link set lo up && hostname localhost && exec .venv/bin/pytest tests/remote "$@"' - "$@"
