#!/bin/sh
# One piece of the campaign, in under 10 minutes. Run it again while it says that jobs are left.
#   sh data/campaign/run.sh FOLDER            on an H100 or H200
#   sh data/campaign/run.sh FOLDER rehearse   each kind of job at toy size, on the CPU
set -eu
out=${1:?name a folder for the runs}
here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
export PYTHONPATH="$here/../..:$here/../../collectors${PYTHONPATH:+:$PYTHONPATH}"
export PERFMODEL_HOME="$out/home" HF_HUB_OFFLINE=1
mkdir -p "$out"

orders=$here/orders.jsonl runs=$out/runs.jsonl limits="--minutes 9 --timeout 240"
[ -e "$out/trainer.log" ] || limits="--minutes 7 --timeout 240"
if [ "${2:-}" = rehearse ]; then
    export CUDA_VISIBLE_DEVICES=
    orders=$out/rehearsal.jsonl runs=$out/rehearsal.runs.jsonl limits=
    [ -e "$orders" ] || "$python" "$here/make.py" --gpu cpu --out "$orders"
fi

if [ ! -e "$out/trainer.log" ]; then
    # Only this step needs perfmodel's own dependencies, so the rest goes on without it.
    timeout -k 10 120 "$python" -m perfmodel run --steps 5 -- "$python" "$here/trainer_script.py" \
        > "$out/trainer.log" 2>&1 || echo "perfmodel run failed. Delete $out/trainer.log to retry."
    tail -n 15 "$out/trainer.log"
fi
exec "$python" -m perfmodel_collectors "$orders" --out "$runs" $limits
