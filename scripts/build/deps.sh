#!/bin/bash
# deps.sh GROUP... [-- COMPILER FLAGS] : installs what these groups of the table below lack.
# It looks for headers, commands and Python modules rather than packages, so a site's environment
# modules count. The Makefile passes CXX, PYTHON, PROTOC and ONNX_PROTO.
# With ONLY_LOOK set, it only says what is missing.
set -euo pipefail

CXX=${CXX:-g++}
PYTHON=${PYTHON:-/usr/bin/python3}
PATH=$PATH:/usr/sbin

# group, Debian package, what to look for, its name, and what a site's module would be called
needs="
build     g++                          command ${CXX%% *}                      GCC
build     pkg-config                   command pkg-config                      pkg-config
build     libopenmpi-dev               header  mpi.h                           OpenMPI
build     libhdf5-dev                  header  hdf5.h                          HDF5
build     libboost-program-options-dev library boost_program_options           Boost
build     librandom123-dev             header  Random123/philox.h              Random123
build     libfmt-dev                   header  fmt/core.h                      fmt
build     nlohmann-json3-dev           header  nlohmann/json.hpp               nlohmann_json
build     libutfcpp-dev                header  utf8.h                          utfcpp
build     libxxhash-dev                header  xxhash.h                        xxHash
build     zlib1g-dev                   header  zlib.h                          zlib
build     liblzf-dev                   header  lzf.h                           LibLZF
build     libzip-dev                   header  zip.h                           libzip
build     libjpeg-dev                  header  jpeglib.h                       libjpeg-turbo
build     libpng-dev                   header  png.h                           libpng
build     libtiff-dev                  header  tiffio.h                        LibTIFF
build     libicu-dev                   header  unicode/normalizer2.h           ICU
build     libpcre2-dev                 header  pcre2.h                         PCRE2
build     libonnx-dev                  header  ${ONNX_PROTO:-onnx/onnx.proto}  ONNX
build     libprotobuf-dev              header  google/protobuf/message.h       protobuf
build     protobuf-compiler            command ${PROTOC:-protoc}               protobuf
build     libsentencepiece-dev         header  sentencepiece_processor.h       SentencePiece
demo      openmpi-bin                  command mpirun                          OpenMPI
demo      dataset-fashion-mnist        folder  /usr/share/datasets/fashion-mnist optional
test      openmpi-bin                  command mpirun                          OpenMPI
test      libboost-test-dev            library boost_unit_test_framework       Boost
test      hdf5-tools                   command h5dump                          HDF5
test      git                          command git                             git
test      python3-pytest               python  pytest                          pytest
test      python3-pytest-xdist         python  xdist                           pytest-xdist
test      python3-numpy                python  numpy                           numpy
test      python3-h5py                 python  h5py                            h5py
test      python3-pil                  python  PIL                             Pillow
test      python3-netcdf4              python  netCDF4                         netCDF4
test      python3-pandas               python  pandas                          pandas
test      python3-tables               python  tables                          PyTables
test      python3-venv                 python  ensurepip                       Python
cuda-pip  python3-venv                 python  ensurepip                       Python
cuda-test libboost-context-dev         library boost_context                   Boost
cuda-test libopenblas-dev              library openblas                        OpenBLAS
lint      clang-format-14              command clang-format-14                 Clang
lint      clang-tidy-14                command clang-tidy-14                   Clang
lint      shellcheck                   command shellcheck                      ShellCheck
lint      python3-venv                 python  ensurepip                       Python
fuzz      clang                        command clang++                         Clang
fuzz      libclang-rt-dev              fuzzer  clang++                         compiler-rt
portable  clang                        command clang++                         Clang
portable  lld                          command ld.lld                          LLD
portable  qemu-user                    command qemu-aarch64                    QEMU
slurm     slurmctld                    command slurmctld                       Slurm
slurm     slurmd                       command slurmd                          Slurm
slurm     slurm-client                 command sbatch                          Slurm
slurm     munge                        command munged                          MUNGE
slurm     iproute2                     command ip                              iproute2
"

groups=" "
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  groups+="$1 "
  shift
done
read -ra compiler <<<"$CXX"
compiler+=("${@:2}")

is_present() {
  case $1 in
    command) command -v "$2" ;;
    fuzzer) compgen -G "$("$2" -print-runtime-dir)/libclang_rt.fuzzer*" ;;
    folder) [ -d "$2" ] ;;
    python) "$PYTHON" -c 'import importlib, sys; importlib.import_module(sys.argv[1])' "$2" ;;
    header) printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$2" | "${compiler[@]}" -E -x c++ - ;;
    library) echo 'int main() {}' | "${compiler[@]}" -x c++ - "-l$2" -o "$scratch/probe" ;;
  esac >/dev/null 2>&1
}

# Asks for a password only from someone who is allowed to use sudo at all.
can_use_sudo() {
  command -v sudo >/dev/null &&
    { sudo -n true 2>/dev/null || { [ -t 0 ] && id -nG | grep -qwE 'sudo|admin|wheel'; }; }
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_get() {
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
}

# Debian starts the daemons that it has just installed, but the tests run private ones.
stop_new_daemons() {
  local package
  for package in "${packages[@]}"; do
    if [[ $package =~ ^(slurmctld|slurmd|munge)$ && -d /run/systemd/system ]]; then
      as_root systemctl disable --now "$package"
    fi
  done
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

packages=()
modules=()
optional=()
while read -r group package kind name module; do
  if [[ -n $group && $groups == *" $group "* && " ${packages[*]} " != *" $package "* ]] &&
    ! is_present "$kind" "$name"; then
    if [ "$module" = optional ]; then
      optional+=("$package")
    else
      packages+=("$package")
      modules+=("$module")
    fi
  fi
done <<<"$needs"
[ $((${#packages[@]} + ${#optional[@]})) -gt 0 ] || exit 0

if [ -z "${ONLY_LOOK:-}" ] && command -v apt-get >/dev/null && { [ "$(id -u)" = 0 ] || can_use_sudo; }; then
  echo "Installing: ${packages[*]} ${optional[*]}"
  apt_get update || echo "Could not update the package lists; trying with the old ones."
  if [ ${#packages[@]} -gt 0 ]; then
    apt_get install -y --no-install-recommends "${packages[@]}" >/dev/null
    stop_new_daemons
  fi
  for package in "${optional[@]}"; do
    apt_get install -y --no-install-recommends "$package" >/dev/null ||
      echo "Going on without $package."
  done
elif [ ${#packages[@]} -gt 0 ]; then
  cat >&2 <<MESSAGE
Some things are missing. On Debian or Ubuntu, as root, "make deps" installs them; or ask for:
  apt-get install ${packages[*]} ${optional[*]}
Or load your site's modules, or Python packages, for:
  $(printf '%s\n' "${modules[@]}" | sort -u | xargs)
docs/install.md says how to point the build at them.
MESSAGE
  exit 1
else
  echo "Going on without ${optional[*]}, which takes root to install."
fi
