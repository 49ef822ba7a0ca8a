#!/usr/bin/env bash
# demo.sh OUT [COMMAND...]: starts the cluster, trains the tagger into OUT, trains it again while a worker is replaced,
# runs COMMAND, and takes the cluster down.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
manual=docs/how-to/try-a-cluster-in-containers.md

fail() {
    echo "error: $*" >&2
    exit 1
}

# Bash holds a signal back until a command in the foreground has ended.
interruptibly() {
    local status=0
    "$@" &
    running=$!
    wait "$running" || status=$?
    running=
    return "$status"
}

take_down() {
    local status=$?
    set +e
    trap '' INT TERM HUP PIPE
    [[ -z $running ]] || kill "$running" 2>/dev/null
    # In a process group of its own, which a second Ctrl-C does not reach.
    set -m
    "${compose[@]}" --progress quiet down --remove-orphans --timeout 5 </dev/null &
    set +m
    if ! wait $!; then
        echo "error: containers may be left; run: $DEMO_COMPOSE -p $COMPOSE_PROJECT_NAME down --remove-orphans" >&2
        ((status)) || status=1
    fi
    [[ -z $owner ]] || chown -Rh "$owner" "$DEMO_OUT"
    rm -rf "$private"
    ((status)) || echo "The result is in $DEMO_OUT"
    exit "$status"
}

[[ -n ${1-} ]] || fail "usage: $0 OUT [COMMAND...], where OUT is a folder for the result"
out=$1
shift

# The first Compose, which cannot read this file, has no `ls`.
if docker compose version &>/dev/null; then
    export DEMO_COMPOSE="docker compose"
elif docker-compose ls --help &>/dev/null; then
    export DEMO_COMPOSE=docker-compose
else
    fail "install Docker with Compose 2.20 or later, or use make cluster-demo-podman (see $manual)"
fi
read -ra compose <<<"$DEMO_COMPOSE"
"${compose[@]}" ls &>/dev/null ||
    fail "no Docker engine answers; start one that you may use, or use make cluster-demo-podman (see $manual)"

mkdir -p -- "$out" || fail "cannot make $out; choose another OUT"
[[ -w $out && -z $(ls -A -- "$out") ]] || fail "$out is not an empty folder that you can write to; choose another OUT"
DEMO_OUT=$(CDPATH='' cd -- "$out" && pwd -P)

private=$(mktemp -d) owner='' running=''
export COMPOSE_FILE=$here/compose.yaml COMPOSE_PROJECT_NAME=sparkdl-demo-$$
# Compose would call the container of each finished job an orphan.
export COMPOSE_IGNORE_ORPHANS=true
export DEMO_OUT DEMO_SECRET_FILE=$private/secret DEMO_USER
# The second run must outlast the start of a container and of its executor, which took up to 64 epochs on two cores.
export DEMO_EPOCHS=${DEMO_EPOCHS:-300}
trap take_down EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

(umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$DEMO_SECRET_FILE")
DEMO_USER=$(id -u):$(id -g)
if ((EUID == 0)); then
    # The containers are never root, so root lends them the folder.
    owner=$DEMO_USER DEMO_USER=10001:10001
    chown "$DEMO_USER" "$DEMO_OUT" "$DEMO_SECRET_FILE"
fi

[[ -n ${DEMO_IMAGE-} ]] || interruptibly "${compose[@]}" build master
echo "Starting a master and two workers"
interruptibly "${compose[@]}" --progress quiet up --detach --wait worker-1 worker-2 || {
    "${compose[@]}" logs --tail 20 >&2
    fail "the cluster did not start"
}
echo "The master's page is at http://$("${compose[@]}" port master 8080)"
# Podman loses the exit status under --rm, and replaces the running workers without --no-deps.
interruptibly "${compose[@]}" --progress quiet run -T --no-deps --use-aliases submit
echo "Training again for $DEMO_EPOCHS epochs, while a worker is replaced"
interruptibly "$here/replace-worker.sh"
(($# == 0)) || interruptibly "$@"
