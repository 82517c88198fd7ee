#!/usr/bin/env bash
# Set up ipu-deploy and run it, on this machine or across a pod. See ./run_ipu.sh --help and docs/pod/launching.md.
set -eu # plain POSIX, since people also type `sh run_ipu.sh`

root=$(dirname "$(readlink -f "$0")")

# The launcher needs only the standard library, so any recent Python will do to start it.
for python in "${IPU_PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11 python3.10 python3.9 python3.8; do
    if "$python" -IS -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
        start='import sys; sys.path.insert(0, sys.argv.pop(1)); from ipu.launch.main import main; main()'
        exec "$python" -IS -c "$start" "$root" "$@"
    fi
done
echo "run_ipu.sh: found no Python 3.8 or later. Install one, or name it in IPU_PYTHON." >&2
exit 1
