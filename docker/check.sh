#!/usr/bin/env bash
# demo.sh OUT docker/check.sh: looks into the cluster after the demo's runs, and fails if it is not as documented.
set -uo pipefail
read -ra compose <<<"${DEMO_COMPOSE:?run docker/demo.sh OUT docker/check.sh}"
# demo.sh removes the secret's folder, however the run ends.
scratch=$(dirname "$DEMO_SECRET_FILE")
failures=0

report() {
    if (($1 == 0)); then
        echo "ok      $2"
    else
        echo "FAILED  $2"
        ((++failures))
    fi
}

inside() {
    "${compose[@]}" exec -T "$1" bash -ec "$2" </dev/null
}

# Succeeds if the master's answer to a submit has the text $1, and the submit fails.
refused() {
    local answer=$1 output
    shift
    ! output=$("${compose[@]}" run -T --no-deps "$@" \
        --master spark://master:7077 jobs/train_tagger.py --out /tmp/out 2>&1 </dev/null) &&
        [[ $output == *"$answer"* ]]
}

echo "Repeating the second run on one worker, undisturbed"
DEMO_JOB="--workers 1 --virtual-workers 2 --epochs $DEMO_EPOCHS --out /out/one-worker" \
    "${compose[@]}" --progress quiet run -T --no-deps --use-aliases submit </dev/null &&
    cmp "$DEMO_OUT"/{worker-replaced,one-worker}/model.safetensors
report $? "replacing a worker changed no bit of the model"

addresses=()
for worker in worker-1 worker-3; do
    addresses+=("$(inside "$worker" 'hostname -i')")
    user=$(inside "$worker" 'id -u') && ((user != 0))
    report $? "$worker at ${addresses[-1]} runs as uid $user, not as root"

    # All of /tmp, since a worker that missed its cache folder would make another there.
    built=$(inside "$worker" 'find /opt/sparkdl/kernels -name "*.kernel"')
    added=$(inside "$worker" 'find /tmp -name "*.kernel"')
    [[ -n $built && -z $added ]]
    report $? "$worker compiled nothing ($(grep -c . <<<"$built") kernels in the image, $(grep -c . <<<"$added") added)"
done
[[ ${addresses[0]} != "${addresses[1]}" ]]
report $? "the workers' addresses differ"

page=$("${compose[@]}" port master 8080)
[[ $page == 127.0.0.1:* ]] && curl -fsS --noproxy '*' "http://$page/environment/" >"$scratch/seen"
report $? "the master's page answers at $page"

inside master 'echo >/dev/tcp/master/7077; ! (echo >/dev/tcp/master/6066) 2>/dev/null'
report $? "the master's REST port is closed"

# The workers log each executor's command line.
{
    "${compose[@]}" logs &&
        inside master 'ps -eww -o args' &&
        inside worker-1 'ps -eww -o args; cat /tmp/home/work/*/*/std*' &&
        inside worker-3 'ps -eww -o args; cat /tmp/home/work/*/*/std*'
} >>"$scratch/seen" && ! grep -qFf "$DEMO_SECRET_FILE" "$scratch/seen"
report $? "the secret is not on that page, nor in a log or command line of the master, workers and executors"

echo "Submitting with a wrong secret and with none; Spark gives up after a minute"
echo wrong >"$scratch/wrong"
chmod a+r "$scratch/wrong"
DEMO_SECRET_FILE=$scratch/wrong refused "Authentication failed" submit spark-submit &
wrong=$!
refused "Unknown challenge message" --entrypoint spark-submit submit
report $? "the master refuses a submit without a secret"
wait "$wrong"
report $? "the master refuses a submit with a wrong secret"

admitted=$("${compose[@]}" logs master | grep -c "Registered app")
report $((admitted != 3)) "the master has admitted only the three runs (applications: $admitted)"

((failures == 0))
