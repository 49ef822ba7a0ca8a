#!/usr/bin/env bash
# podman.sh OUT: the demo and its checks, on a machine with no Docker engine and no registry to pull from.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
manual=docs/how-to/try-a-cluster-in-containers.md

fail() {
    echo "error: $*" >&2
    exit 1
}

[[ $# == 1 && -n $1 ]] || fail "usage: $0 OUT, where OUT is a folder for the result"
((EUID == 0)) || fail "run this as root, since it makes namespaces"
PATH=$PATH:/usr/lib/podman:/usr/libexec/podman
for tool in aardvark-dns buildah catatonit curl ip iptables mmdebstrap netavark pgrep podman runc unshare; do
    command -v "$tool" >/dev/null || fail "$tool is missing; $manual lists the packages to install"
done
docker compose version &>/dev/null || docker-compose ls --help &>/dev/null ||
    fail "Compose 2.20 or later is missing; $manual says how to install it"

if [[ -z ${DEMO_IMAGE-} ]]; then
    export DEMO_IMAGE=localhost/sparkdl-criteria-demo
    "$here/podman-build.sh" "$DEMO_IMAGE"
fi
exec unshare --net --mount "$here/podman-engine.sh" "$here/demo.sh" "$1" "$here/check.sh"
