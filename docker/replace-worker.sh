#!/usr/bin/env bash
# The second act of demo.sh: a longer run, during which one worker's container is killed and a new one joins.
set -euo pipefail
read -ra compose <<<"${DEMO_COMPOSE:?run docker/demo.sh OUT}"
# demo.sh removes the secret's folder, however the run ends.
log=$(dirname "$DEMO_SECRET_FILE")/job.log

fail() {
    echo "error: $*" >&2
    exit 1
}

# Returns once the job has shown progress in two epochs after the line $1, so that one of them has ended.
await_epoch_after() {
    until (($(sed -n "/$1/,\$p" "$log" | grep -o '^epoch [0-9]*' | uniq | wc -l) >= 2)); do
        kill -0 "$job" 2>/dev/null || fail "the job ended too soon; if it did not fail, raise DEMO_EPOCHS"
        sleep 0.5
    done
}

: >"$log"
DEMO_JOB="--workers 2 --min-workers 1 --virtual-workers 2 --epochs $DEMO_EPOCHS --out /out/worker-replaced" \
    "${compose[@]}" --progress quiet run -T --no-deps --use-aliases submit </dev/null &> >(tee "$log") &
job=$!
trap 'kill "$job" 2>/dev/null || true' EXIT

await_epoch_after '^Training on'
echo "Killing and removing worker-2"
"${compose[@]}" --progress quiet kill worker-2
"${compose[@]}" --progress quiet rm --force worker-2 >/dev/null

await_epoch_after '^fit: attempt .* failed'
echo "Starting worker-3"
"${compose[@]}" --progress quiet up --detach --no-deps worker-3
wait "$job"

workers=$("${compose[@]}" exec -T master python -c \
    'import json, sys; print(*(epoch["workers"] for epoch in json.load(sys.stdin)["history"]))' \
    <"$DEMO_OUT/worker-replaced/metrics.json")
tr ' ' '\n' <<<"$workers" | uniq -c | awk '{print "Epochs on " $2 " of 2 workers: " $1}'
[[ ${workers// /} =~ ^2+1+2+$ ]] ||
    fail "expected two workers, then one, then two; if the run ended before worker-3 had started, raise DEMO_EPOCHS"
