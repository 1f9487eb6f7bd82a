#!/bin/bash
# sysroot.sh ARCHITECTURE FOLDER : unpacks Debian's libraries for another architecture, such as
# arm64, for a cross build. apt keeps its state in FOLDER, so this needs no root and cannot conflict
# with the packages of this machine.
set -euo pipefail

architecture=$1
root=$(realpath -m "$2")
state=$root/apt
mkdir -p "$state/lists/partial" "$state/archives/partial"
touch "$state/status"

private_apt() {
  apt-get -qq -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" \
    -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" \
    -o APT::Sandbox::User="$(id -un)" "$@"
}

# g++ brings the C and C++ libraries.
mapfile -t packages < <(awk '$1 == "build" && $2 ~ /-dev$/ { print $2 }' "$(dirname "$0")/deps.sh")
private_apt update
private_apt install -y --download-only --no-install-recommends g++ "${packages[@]}"
for package in "$state"/archives/*.deb; do
  case ${package##*/} in
    lib* | zlib* | *-dev_*) dpkg-deb --extract "$package" "$root" ;;
  esac
done
rm -r "$state"

# An absolute link would lead out of the folder.
find "$root" -type l -lname '/*' | while read -r link; do
  ln -sfnr "$root$(readlink "$link")" "$link"
done
