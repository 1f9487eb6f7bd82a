"""For Spack 1.0 or later. docs/install.md says how to use it, and how far it has been tried."""

from spack.package import Prefix, Spec, conflicts, depends_on, version
from spack_repo.builtin.build_systems.cuda import CudaPackage
from spack_repo.builtin.build_systems.makefile import MakefilePackage


class Lockstep(MakefilePackage, CudaPackage):
    """Trains neural networks to one result, bit for bit, on any layout and across any restart."""

    # It has no URL: `spack dev-build` takes the source from the working folder.
    version("0.1.0")

    depends_on("cxx", type="build")
    depends_on("pkgconfig", type="build")
    depends_on("onnx", type="build")  # only its schema
    depends_on("nlohmann-json", type="build")
    depends_on("random123", type="build")
    depends_on("utf8cpp", type="build")
    depends_on("boost+program_options")
    depends_on("fmt")
    depends_on("hdf5@1.10.7:")
    depends_on("icu4c")
    depends_on("libjpeg-turbo")
    depends_on("liblzf")
    depends_on("libpng")
    depends_on("libtiff")
    depends_on("libzip")
    depends_on("openmpi")
    depends_on("pcre2")
    depends_on("protobuf@3.21~shared")  # later ones need Abseil's libraries too
    depends_on("sentencepiece")
    depends_on("xxhash")
    depends_on("zlib-api")
    depends_on("cuda@12:", when="+cuda")
    depends_on("cudnn@9:", when="+cuda")
    depends_on("nccl@2.14:", when="+cuda")

    conflicts("%gcc@:10")
    conflicts("cuda_arch=none", when="+cuda", msg="name the GPUs, as in cuda_arch=80,90")

    def edit(self, spec: Spec, prefix: Prefix) -> None:
        options = [
            f"PREFIX={prefix}",
            f"BUILD={self.stage.path}/build",
            f"MPICC={spec['openmpi'].mpicc}",
            f"HDF5_ROOT={spec['hdf5'].prefix}",
            f"PROTOC={spec['protobuf'].prefix.bin.protoc}",
            f"ONNX_PROTO={spec['onnx'].prefix.include}/onnx/onnx.proto",
            f"CPPFLAGS=-I{spec['utf8cpp'].prefix.include.utf8cpp}",
            f"CUDA={int(spec.satisfies('+cuda'))}",
        ]
        if spec.satisfies("+cuda"):
            options += [
                f"CUDA_HOME={spec['cuda'].prefix}",
                f"CUDNN_ROOT={spec['cudnn'].prefix}",
                f"NCCL_ROOT={spec['nccl'].prefix}",
                f"CUDA_ARCHS={' '.join(spec.variants['cuda_arch'].value)}",
                # `make cudnn-frontend` puts it there beforehand.
                "CUDNN_FRONTEND_ROOT=build/cudnn-frontend",
            ]
        self.build_targets = ["all", *options]
        self.install_targets = ["install", *options]
