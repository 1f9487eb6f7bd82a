#!/bin/bash
# Packs lockstep for a machine that has a GPU, CUDA and Python, but no network and none of the
# other libraries. There: tar xf lockstep-pack.tar.gz && lockstep-pack/check
#
# usage: scripts/offline/pack.sh [PROGRAM [ARCHIVE]]
set -euo pipefail

repository=$(cd "$(dirname "$0")/../.." && pwd)
program=${1:-$repository/build/lockstep}
archive=${2:-$repository/build/lockstep-pack.tar.gz}
most_bytes=$((60 << 20))

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
pack=$stage/lockstep-pack
mkdir -p "$pack"/{bin,jobs,libexec,lib/openmpi,lib/pmix,share,scripts/{bench,offline,reference}}

mpi_folder() {
  ompi_info --path "$1" --parsable | cut -d: -f3
}

cp "$program" "$pack/libexec/lockstep"
cp -L "$(command -v mpirun)" "$pack/libexec/mpirun"
cp -rL "$(mpi_folder pkgdatadir)" "$pack/share/openmpi"

# One node needs none of Open MPI's plug-ins for networks, schedulers or files.
for plugin in "$(mpi_folder pkglibdir)"/mca_*.so; do
  case ${plugin##*/} in
    *_ucx.so | *_ofi.so | *_openib.so | *_slurm.so | *_rsh.so | *_flux.so) ;;
    mca_mtl_* | mca_io_romio* | mca_pml_cm.so | mca_btl_tcp.so) ;;
    mca_atomic_* | mca_memheap_* | mca_scoll_* | mca_spml_* | mca_sshmem_*) ;;
    *) cp -L "$plugin" "$pack/lib/openmpi/" ;;
  esac
done

# The C library stays the machine's own, because its driver and CUDA's tools were built for it.
libraries=$(ldd "$program" "$pack/libexec/mpirun" "$pack"/lib/openmpi/* |
  awk '$2 == "=>" { print $1, $3 }' | sort -u)
while read -r name file; do
  case $name in
    libc.so.* | libm.so.* | libdl.so.* | librt.so.* | libpthread.so.* | libresolv.so.*) ;;
    *) cp -L "$file" "$pack/lib/$name" ;;
  esac
done <<<"$libraries"

cp "$repository/scripts/offline/launch.sh" "$pack/bin/lockstep"
ln -s lockstep "$pack/bin/mpirun"
cp "$repository/scripts/offline/launch_check.sh" "$pack/check"
cp "$repository"/scripts/offline/check*.py "$pack/scripts/offline/"
cp "$repository"/scripts/bench/bench*.py "$pack/scripts/bench/"
cp "$repository"/scripts/reference/torch_*.py "$pack/scripts/reference/"
cp -r "$repository"/jobs/{bench,gpu} "$pack/jobs/"

tar -C "$stage" --owner=0 --group=0 -czf "$archive" lockstep-pack
bytes=$(wc -c <"$archive")
echo "$archive: $((bytes >> 20)) MiB"
if ((bytes > most_bytes)); then
  echo "that is over $((most_bytes >> 20)) MiB; build with fewer CUDA_ARCHS, or without -g" >&2
  exit 1
fi
