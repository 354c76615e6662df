/* A stand-in for the CUDA libraries, so that onnxruntime-gpu's provider runs its host code without a GPU.
 *
 * Device memory is host memory, and a kernel launch does nothing. So loading, optimizers, placement, the choice of
 * kernels and the host's checks are real, and values are not. A copy to the host gives zeros.
 *
 * Only functions whose results the provider reads are written here. build.py adds all others, which return success.
 *
 *   STAND_IN_SM=75     chooses the architecture. The default is 86.
 *   STAND_IN_TRACE=1   prints each launch, copy and capture on stderr.
 */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver_types.h"
#include "vector_types.h"

enum {
    CUDA_VERSION = 13000,
    CUDNN_VERSION = 90100,
    DEFAULT_ARCHITECTURE = 86,
    ALIGNMENT = 512,
    MAX_KERNELS = 400000,
    MAX_NAME = 150,
    /* The device is about an RTX 3080. */
    MULTIPROCESSORS = 64,
    WARP_SIZE = 32,
    THREADS_PER_BLOCK = 1024,
    THREADS_PER_MULTIPROCESSOR = 1536,
    BLOCKS_PER_MULTIPROCESSOR = 16,
    BLOCK_DEPTH = 64,
    GRID_WIDTH = 2147483647,
    GRID_HEIGHT = 65535, /* and its depth */
    REGISTERS = 65536,
    SHARED_PER_BLOCK = 49152,
    SHARED_PER_BLOCK_OPT_IN = 101376,
    SHARED_PER_MULTIPROCESSOR = 102400,
    L2_CACHE = 4 << 20,
};
static const size_t MEMORY = 8ul << 30;

/* ---- What the tests read, through ctypes */

long stand_in_launches;
long stand_in_copies_to_host;
long stand_in_copies_to_device;
long stand_in_replays;

static void trace(const char *format, ...) {
    if (!getenv("STAND_IN_TRACE")) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
}

/* ---- The device */

static int architecture(void) {
    const char *chosen = getenv("STAND_IN_SM");
    return chosen ? atoi(chosen) : DEFAULT_ARCHITECTURE;
}

static cudaError_t answer(int *result, int value) {
    *result = value;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int *device) { return answer(device, 0); }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return answer(blocks, 2); }
size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .name = "stand-in",
        .major = architecture() / 10,
        .minor = architecture() % 10,
        .totalGlobalMem = MEMORY,
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = WARP_SIZE,
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .maxThreadsPerMultiProcessor = THREADS_PER_MULTIPROCESSOR,
        .maxBlocksPerMultiProcessor = BLOCKS_PER_MULTIPROCESSOR,
        .maxThreadsDim = {THREADS_PER_BLOCK, THREADS_PER_BLOCK, BLOCK_DEPTH},
        .maxGridSize = {GRID_WIDTH, GRID_HEIGHT, GRID_HEIGHT},
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .sharedMemPerBlock = SHARED_PER_BLOCK,
        .sharedMemPerBlockOptin = SHARED_PER_BLOCK_OPT_IN,
        .sharedMemPerMultiprocessor = SHARED_PER_MULTIPROCESSOR,
        .l2CacheSize = L2_CACHE,
    };
    return cudaSuccess;
}

/* Its name in CUDA 12. */
cudaError_t cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties) { return cudaGetDeviceProperties(properties); }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, architecture() / 10);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, architecture() % 10);
    case cudaDevAttrMultiProcessorCount: return answer(value, MULTIPROCESSORS);
    case cudaDevAttrWarpSize: return answer(value, WARP_SIZE);
    case cudaDevAttrMaxThreadsPerBlock: return answer(value, THREADS_PER_BLOCK);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return answer(value, THREADS_PER_MULTIPROCESSOR);
    case cudaDevAttrMaxGridDimX: return answer(value, GRID_WIDTH);
    case cudaDevAttrMaxGridDimY: return answer(value, GRID_HEIGHT);
    case cudaDevAttrMaxGridDimZ: return answer(value, GRID_HEIGHT);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, SHARED_PER_BLOCK);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(value, SHARED_PER_BLOCK_OPT_IN);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return answer(value, SHARED_PER_MULTIPROCESSOR);
    default: return answer(value, 1);
    }
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .ptxVersion = architecture(),
        .binaryVersion = architecture(),
        .maxDynamicSharedSizeBytes = SHARED_PER_BLOCK_OPT_IN,
    };
    return cudaSuccess;
}

/* ---- Errors */

static __thread cudaError_t last_error;

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

#define DESCRIBES_AN_ERROR(function) \
    const char *function(void) { return "an error in the stand-in for CUDA"; }

DESCRIBES_AN_ERROR(cudaGetErrorName)
DESCRIBES_AN_ERROR(cudaGetErrorString)
DESCRIBES_AN_ERROR(cublasGetStatusName)
DESCRIBES_AN_ERROR(cublasGetStatusString)
DESCRIBES_AN_ERROR(cudnnGetErrorString)

/* ---- Memory */

cudaError_t cudaMalloc(void **memory, size_t size) {
    if (posix_memalign(memory, ALIGNMENT, size ? size : 1)) return cudaErrorMemoryAllocation;
    memset(*memory, 0, size);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **memory, size_t size) { return cudaMalloc(memory, size); }
cudaError_t cudaHostAlloc(void **memory, size_t size) { return cudaMalloc(memory, size); }
cudaError_t cudaMallocFromPoolAsync(void **memory, size_t size) { return cudaMalloc(memory, size); }

cudaError_t cudaFree(void *memory) {
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) { return cudaFree(memory); }
cudaError_t cudaFreeAsync(void *memory) { return cudaFree(memory); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = MEMORY;
    return cudaSuccess;
}

cudaError_t cudaMemset(void *memory, int value, size_t size) {
    if (size) memset(memory, value, size);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t size) { return cudaMemset(memory, value, size); }

/* No kernel has written what is copied to the host. Zeros are what a guard counts on input that is in order. */
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToHost) {
        stand_in_copies_to_host++;
        trace("TO HOST %zu bytes\n", size);
        return cudaMemset(to, 0, size);
    }
    if (kind == cudaMemcpyHostToDevice) {
        stand_in_copies_to_device++;
        trace("TO DEVICE %zu bytes\n", size);
    }
    if (size) memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return cudaMemcpy(to, from, size, kind);
}

/* Attention kernels keep the size of their shared memory in a symbol, and are not chosen if it is 0. */
cudaError_t cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size) {
    cudaMemset(to, 0, size);
    return size == sizeof(int) ? answer(to, 32768) : cudaSuccess;
}

/* ---- Handles, which only have to differ from NULL and from each other */

#define MAKES_A_HANDLE(function) \
    cudaError_t function(void **handle) { return cudaMalloc(handle, sizeof *handle); }

MAKES_A_HANDLE(cudaStreamCreate)
MAKES_A_HANDLE(cudaStreamCreateWithFlags)
MAKES_A_HANDLE(cudaStreamCreateWithPriority)
MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaEventCreateWithFlags)
MAKES_A_HANDLE(cudaGraphInstantiate)
MAKES_A_HANDLE(cudaMemPoolCreate)
MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cublasLtCreate)
MAKES_A_HANDLE(cudnnCreate)
MAKES_A_HANDLE(cudnnCreateTensorDescriptor)
MAKES_A_HANDLE(cudnnCreateReduceTensorDescriptor)

/* ---- Launches. nvcc compiles `kernel<<<grid, block>>>()` to the functions that start with two underscores */

static struct {
    const void *function;
    const char *name;
} kernels[MAX_KERNELS];
static int kernel_count;

static __thread struct {
    dim3 grid, block;
    size_t shared_memory;
    void *stream;
} next_launch;

void **__cudaRegisterFatBinary(void) {
    static void *binary;
    return &binary;
}

void __cudaRegisterFunction(void **binary, const void *function, char *device_function, const char *name) {
    if (kernel_count == MAX_KERNELS) return;
    kernels[kernel_count].function = function;
    kernels[kernel_count++].name = name;
}

static const char *name_of(const void *function) {
    for (int i = 0; i < kernel_count; i++)
        if (kernels[i].function == function) return kernels[i].name;
    return "?";
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, void *stream) {
    next_launch.grid = grid;
    next_launch.block = block;
    next_launch.shared_memory = shared_memory;
    next_launch.stream = stream;
    return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_memory, void **stream) {
    *grid = next_launch.grid;
    *block = next_launch.block;
    *shared_memory = next_launch.shared_memory;
    *stream = next_launch.stream;
    return cudaSuccess;
}

/* Like a real device, this rejects a launch that is empty or too large. */
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block) {
    long threads = (long)block.x * block.y * block.z;
    int is_empty = !grid.x || !grid.y || !grid.z || !threads;
    int is_too_large = grid.y > GRID_HEIGHT || grid.z > GRID_HEIGHT || threads > THREADS_PER_BLOCK;
    if (getenv("STAND_IN_TRACE")) /* finding the name is slow */
        trace("LAUNCH %.*s, %u x %u x %u blocks of %ld\n", MAX_NAME, name_of(function), grid.x, grid.y, grid.z, threads);
    if (is_empty || is_too_large) return last_error = cudaErrorInvalidConfiguration;
    stand_in_launches++;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *function, dim3 grid, dim3 block) {
    return cudaLaunchKernel(function, grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *function) {
    return cudaLaunchKernel(function, launch->gridDim, launch->blockDim);
}

cudaError_t cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    function(argument);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1;
    return cudaSuccess;
}

/* ---- Graph capture */

static int is_capturing;

cudaError_t cudaStreamIsCapturing(void *stream, int *status) { return answer(status, is_capturing); }

cudaError_t cudaStreamBeginCapture(void) {
    trace("BEGIN CAPTURE\n");
    return answer(&is_capturing, 1);
}

cudaError_t cudaStreamEndCapture(void *stream, void **graph) {
    trace("END CAPTURE\n");
    is_capturing = 0;
    return cudaMalloc(graph, sizeof *graph);
}

/* Like a real device, this cannot wait for a stream that is only being recorded. */
cudaError_t cudaStreamSynchronize(void) {
    trace("SYNCHRONIZE\n");
    return is_capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaGraphLaunch(void) {
    stand_in_replays++;
    trace("REPLAY\n");
    return cudaSuccess;
}
