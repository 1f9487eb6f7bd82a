#!/bin/bash
# A pack's `check`: starts check.py with the pack's programs. `check --help` lists its options.
pack=$(cd "$(dirname "$0")" && pwd)
export PATH=$pack/bin:$PATH
python=${PYTHON:-python3}

# On many machines the only cuDNN and NCCL are those that came with PyTorch.
if wheels=$("$python" -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null); then
  while read -r wheel; do
    for folder in "$wheel"/*/lib; do
      export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
    done
  done <<<"$wheels"
fi
exec "$python" "$pack/scripts/offline/check.py" --lockstep "$pack/bin/lockstep" "$@"
