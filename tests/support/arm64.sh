#!/usr/bin/env bash
# arm64.sh FOLDER REQUIREMENT...: unpacks Debian's emulator as FOLDER/qemu, its Python for arm64 into FOLDER/root, and
# the requirements' aarch64 wheels into FOLDER/wheels. It needs no root, and installs nothing.
set -euo pipefail
folder=$(realpath -m "$1")
shift
mkdir -p "$folder"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# unpack ARCHITECTURE TARGET PACKAGE...: apt gets a state of its own, in which nothing is installed yet.
unpack() {
    local state=$work/$1 target=$2 package
    mkdir -p "$state"/{lists,archives}/partial "$target"
    touch "$state/status"
    local apt=(
        apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures::=$1" -o "APT::Sandbox::User=$(id -un)"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state" -o Debug::NoLocking=true
    )
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends "${@:3}"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --extract "$package" "$target"
    done
}

unpack "$(dpkg --print-architecture)" "$work/qemu" qemu-user-static
cp --dereference "$work/qemu/usr/bin/qemu-aarch64-static" "$folder/qemu"
unpack arm64 "$folder/root" python3 libstdc++6
version=$(readlink "$folder/root/usr/bin/python3")
"${PYTHON:-python3}" -m pip install --quiet --no-compile --target "$folder/wheels" --only-binary :all: \
    --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 "$@"
