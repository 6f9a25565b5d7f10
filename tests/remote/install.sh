#!/bin/bash
# Install NDIF under build/, unless it is there. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
server=$PWD/build/ndif

if [ ! -e "$server/.installed" ]; then
  command -v micromamba >/dev/null || { echo "make test-remote needs micromamba on PATH." >&2; exit 1; }
  # Python 3.12 against the client's 3.11, since code that crosses versions is what breaks.
  micromamba create --quiet --yes --root-prefix "$PWD/build/mamba" --prefix "$server" --channel conda-forge \
    python=3.12 pip pytorch-cpu=2.13.0 redis-server
  # From transformers 5.23, NDIF's sandbox cannot build its weightless model.
  "$server/bin/pip" install --quiet 'ndif[api,ray]==0.1.2' nnsight==0.8.1 ray==2.61.0 transformers==5.22.2 \
    'moto[s3]==5.2.7' flask flask-cors
  # NDIF removes this variable from its sandbox's environment.
  echo 'import os; os.environ["HF_HUB_OFFLINE"] = "1"' >"$server/lib/python3.12/site-packages/offline.pth"
  touch "$server/.installed"
fi
