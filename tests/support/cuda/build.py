"""Install a release of onnxruntime-gpu, and build stand-ins for the CUDA libraries that its provider links.

    python tests/support/cuda/build.py FOLDER RELEASE
    LD_LIBRARY_PATH=FOLDER/lib PYTHONPATH=FOLDER/python gqa-fuser inspect MODEL --target cuda --provider cuda

It needs gcc and binutils. From 1.28 the provider looks for cuDNN only when a node needs it, and finds none here.
"""

import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("stand_in.c")
# The layout of cudaDeviceProp differs between the major versions of CUDA.
HEADERS = {
    "libcudart.so.12": ["nvidia-cuda-runtime-cu12==12.4.*", "nvidia-cuda-nvcc-cu12==12.4.*"],
    "libcudart.so.13": ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*"],
}
# The provider opens the driver by name and looks these up in it, so its own symbols do not show them.
DRIVER = "libcuda.so.1"
DRIVER_FUNCTIONS = {
    *("cuGetErrorName", "cuDeviceGetAttribute", "cuFuncSetAttribute", "cuFuncSetCacheConfig"),
    *("cuLinkCreate_v2", "cuLinkAddFile_v2", "cuLinkAddData_v2", "cuLinkComplete", "cuLinkDestroy"),
    *("cuModuleLoadData", "cuModuleGetFunction", "cuModuleUnload", "cuLaunchKernel", "cuLaunchCooperativeKernel"),
}
NVIDIA_LIBRARY = re.compile(r"lib(?:cu|nv)\w*\.so\.\d+")
NVIDIA_FUNCTION = re.compile(r"^(?:__cuda|cu|nvrtc|create(?:Infer|Nv)|getInfer|getPlugin|initLibNv)\w*", re.MULTILINE)


def output_of(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install(folder, *requirements):
    options = ["--quiet", "--no-compile", "--no-deps", "--target", folder]
    output_of(sys.executable, "-m", "pip", "install", *options, *requirements)


def provider_library(folder, provider):
    return folder / "python" / "onnxruntime" / "capi" / f"libonnxruntime_providers_{provider}.so"


def linked_libraries(library):
    return NVIDIA_LIBRARY.findall(output_of("readelf", "--dynamic", library))


def functions(binary, *options):
    return set(NVIDIA_FUNCTION.findall(output_of("nm", "--format=just-symbols", *options, binary)))


def build_libraries(folder, providers, destination):
    """Write one library with every function that these providers call, and an empty one under each name they link."""
    libraries = [provider_library(folder, provider) for provider in providers]
    destination.mkdir()
    written = destination / "stand_in.o"
    includes = [f"-I{each}" for each in (folder / "headers").rglob("include")]
    output_of("gcc", "-c", "-fPIC", "-O1", "-Wall", *includes, SOURCE, "-o", written)

    called = DRIVER_FUNCTIONS.union(*(functions(each, "--dynamic", "--undefined-only") for each in libraries))
    rest = "".join(f"long {name}(void) {{ return 0; }}\n" for name in sorted(called - functions(written)))
    output_of("gcc", "-shared", "-fPIC", written, "-xc", "-", "-o", destination / "libstand_in.so", input=rest)

    for name in {DRIVER}.union(*map(linked_libraries, libraries)):
        linking = [f"-Wl,-soname,{name}", "-Wl,--no-as-needed", f"-L{destination}", "-lstand_in"]
        output_of("gcc", "-shared", "-xc", "-", *linking, "-o", destination / name, input="")


def build(folder, release):
    install(folder / "python", f"onnxruntime-gpu=={release}")
    (runtime,) = HEADERS.keys() & linked_libraries(provider_library(folder, "cuda"))
    install(folder / "headers", *HEADERS[runtime])
    build_libraries(folder, ["cuda"], folder / "lib")


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve(), sys.argv[2])
