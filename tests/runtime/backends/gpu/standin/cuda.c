/* A stand-in for NVIDIA's driver and runtime. It computes nothing: no kernel runs, and whatever is
 * copied to the host is zero. It counts device memory, and refuses what a real GPU would refuse
 * while a stream is being captured, or what would make the captured graph wrong.
 *
 * run.py adds every other function that ONNX Runtime names, as one that does nothing.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TOTAL (80ull << 30)
#define FIRST_ADDRESS (1ull << 56) /* no process has memory there, so a host's read would crash */
#define MOST_BLOCKS 100000
#define HANDLE(type) ((type)__atomic_add_fetch(&handles, 64, __ATOMIC_RELAXED))

/* Read by the tests. */
size_t standin_used, standin_peak, standin_captures, standin_replays, standin_faults;

static size_t handles = 4096, next_address = FIRST_ADDRESS, block_count;
static struct { size_t start, size; } blocks[MOST_BLOCKS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *captured; /* the stream, or NULL */

static int fault(const char *function, const char *what) {
    fprintf(stderr, "CUDA stand-in: %s %s\n", function, what);
    standin_faults++;
    return cudaErrorStreamCaptureUnsupported; /* the driver's code has the same number */
}

#define NOT_IN_CAPTURE if (captured) return fault(__func__, "during a capture")
#define ON_STREAM(stream) \
    if (captured && (void *)(stream) != captured) return fault(__func__, "outside the captured stream")
#define WITHIN(address, size) \
    if (!within((size_t)(address), size)) return fault(__func__, "reaches outside an allocation")

/* Memory */

static int on_device(const void *address) { return (size_t)address >= FIRST_ADDRESS; }

static int within(size_t address, size_t size) {
    int found = address < FIRST_ADDRESS || !size;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < block_count && !found; i++)
        found = blocks[i].start <= address && address + size <= blocks[i].start + blocks[i].size;
    pthread_mutex_unlock(&lock);
    return found;
}

cudaError_t cudaMalloc(void **address, size_t size) {
    NOT_IN_CAPTURE;
    if (standin_used + size > TOTAL || block_count == MOST_BLOCKS) return cudaErrorMemoryAllocation;
    pthread_mutex_lock(&lock);
    *address = (void *)(blocks[block_count].start = next_address);
    blocks[block_count++].size = size;
    next_address += (size + 1023) / 512 * 512;
    if ((standin_used += size) > standin_peak) standin_peak = standin_used;
    pthread_mutex_unlock(&lock);
    return 0;
}

cudaError_t cudaFree(void *address) {
    NOT_IN_CAPTURE;
    int found = !address;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < block_count && !found; i++)
        if ((found = blocks[i].start == (size_t)address)) {
            standin_used -= blocks[i].size;
            blocks[i] = blocks[--block_count];
        }
    pthread_mutex_unlock(&lock);
    return found ? 0 : fault(__func__, "of an address that is not allocated");
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { *free = (*total = TOTAL) - standin_used; return 0; }
cudaError_t cudaMallocHost(void **address, size_t size) { NOT_IN_CAPTURE; *address = calloc(1, size); return 0; }
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) { return cudaMallocHost(address, size); }
cudaError_t cudaFreeHost(void *address) { NOT_IN_CAPTURE; free(address); return 0; }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    ON_STREAM(stream);
    WITHIN(to, size);
    WITHIN(from, size);
    /* A replay would use that host address again, whatever lies there by then. */
    if (captured && !(on_device(to) && on_device(from))) return fault(__func__, "captures a host address");
    if (!on_device(to)) on_device(from) ? memset(to, 0, size) : memmove(to, from, size);
    return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    NOT_IN_CAPTURE;
    return cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) { ON_STREAM(stream); WITHIN(to, size); return 0; }
cudaError_t cudaMemset(void *to, int value, size_t size) { NOT_IN_CAPTURE; WITHIN(to, size); return 0; }

/* Streams, kernels and graphs */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { *stream = HANDLE(cudaStream_t); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = HANDLE(cudaEvent_t); return 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { NOT_IN_CAPTURE; return 0; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { NOT_IN_CAPTURE; return 0; }
cudaError_t cudaDeviceSynchronize(void) { NOT_IN_CAPTURE; return 0; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    NOT_IN_CAPTURE;
    if (!(captured = stream)) return fault(__func__, "on the default stream");
    return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (stream != captured) return fault(__func__, "with no capture under way");
    captured = NULL;
    *graph = HANDLE(cudaGraph_t);
    standin_captures++;
    return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) { *status = captured && stream == captured; return 0; }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags) { *made = HANDLE(cudaGraphExec_t); return 0; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { NOT_IN_CAPTURE; standin_replays++; return 0; }

/* For `kernel<<<...>>>`, the compiler pushes the configuration, and the kernel's stub pops it. */
static __thread struct { dim3 grid, block; size_t shared; cudaStream_t stream; } call;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    call = (typeof(call)){grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *grid = call.grid, *block = call.block, *shared = call.shared, *stream = call.stream;
    return 0;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    ON_STREAM(stream);
    int fits = grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536;
    return fits && block.x * block.y * block.z - 1 < 1024 ? 0 : fault(__func__, "has an invalid configuration");
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

/* The device has an A100's limits. */

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *device, int number) {
    *device = (struct cudaDeviceProp){
        .name = "stand-in", .major = 8, .minor = 0, .totalGlobalMem = TOTAL, .multiProcessorCount = 108,
        .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535}, .regsPerBlock = 65536,
        .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 163 << 10, .sharedMemPerMultiprocessor = 164 << 10,
    };
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int device) {
    *value = name == cudaDevAttrComputeCapabilityMajor ? 8
           : name == cudaDevAttrMultiProcessorCount ? 108
           : name == cudaDevAttrMaxGridDimX ? 2147483647
           : name == cudaDevAttrMaxSharedMemoryPerBlockOptin ? 163 << 10 : 0;
    return 0;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel) {
    *found = (struct cudaFuncAttributes){.ptxVersion = 80, .binaryVersion = 80, .maxThreadsPerBlock = 1024};
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads, size_t shared, unsigned flags) { *count = 1; return 0; }
cudaError_t cudaGetDevice(int *number) { *number = 0; return 0; }
cudaError_t cudaGetDeviceCount(int *count) { *count = 1; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
const char *cudaGetErrorString(cudaError_t error) { return "refused by the stand-in"; }
const char *cudaGetErrorName(cudaError_t error) { return "refused by the stand-in"; }
int cublasCreate_v2(void **handle) { *handle = HANDLE(void *); return 0; }
int cublasLtCreate(void **handle) { *handle = HANDLE(void *); return 0; }
int cudnnCreate(void **handle) { *handle = HANDLE(void *); return 0; }
size_t cudnnGetVersion(void) { return 91000; }

/* The driver's functions that offramp calls. cuda-bindings finds them through the first. */

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    char newer[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(self, newer) ?: dlsym(self, name);
    return 0;
}

#define RUNTIME(...) { return (CUresult)__VA_ARGS__; }
#define GIVES(result, value) { *result = value; return 0; }
CUresult cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream stream, void **arguments, void **extra)
    RUNTIME(cudaLaunchKernel(kernel, (dim3){gx, gy, gz}, (dim3){bx, by, bz}, arguments, shared, stream))
CUresult cuInit(unsigned flags) { return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuDeviceGet(CUdevice *device, int number) GIVES(device, 0)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) GIVES(context, (CUcontext)64)
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strncpy(name, "stand-in", size); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) RUNTIME(cudaDeviceGetAttribute(value, (int)name, device))
CUresult cuDriverGetVersion(int *version) RUNTIME(cudaDriverGetVersion(version))
CUresult cuStreamCreate(CUstream *stream, unsigned flags) RUNTIME(cudaStreamCreateWithFlags(stream, flags))
CUresult cuStreamSynchronize(CUstream stream) RUNTIME(cudaStreamSynchronize(stream))
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) RUNTIME(cudaMalloc((void **)address, size))
CUresult cuMemFree(CUdeviceptr address) RUNTIME(cudaFree((void *)address))
CUresult cuMemGetInfo(size_t *free, size_t *total) RUNTIME(cudaMemGetInfo(free, total))
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) RUNTIME(cudaMemsetAsync((void *)to, value, size, stream))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) RUNTIME(cudaMemcpyAsync((void *)to, from, size, 0, stream))
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) RUNTIME(cudaMemcpyAsync(to, (void *)from, size, 0, stream))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) RUNTIME(cudaMemcpyAsync((void *)to, (void *)from, size, 0, stream))
