// A stand-in for NVIDIA's driver library, with two GPUs whose memory is the host's. It runs no kernel.
//
// It refuses what the driver's documentation forbids, and appends each allocation, copy, load, launch and wait as a
// line of JSON to the file that STAND_IN_LOG names, if any. It has only the calls that we need, for one thread.
#include <cuda.h>
#include <elf.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { GPUS = 2, MAJOR = 8, MAX_THREADS = 1024, MAX_REGISTERS = 65536, MAX_SHARED = 48 << 10, MAX_PARAMETERS = 256 };

struct CUctx_st { int gpu; };
struct CUstream_st { CUcontext context; CUstream next; };
struct CUlib_st { char *image; };
struct CUkern_st { char *name; int registers, parameters, sizes[MAX_PARAMETERS]; };
struct allocation { CUdeviceptr start; size_t size; int gpu; uint64_t id; struct allocation *next; };

static struct CUctx_st contexts[GPUS] = {{0}, {1}};
static CUcontext stack[64];
static int depth;
static CUstream streams;
static struct allocation *allocations;
static uint64_t last_id;

static void record(const char *format, ...) {
    static const char *path;
    if (!path) path = getenv("STAND_IN_LOG") ?: "";
    if (!*path) return;
    FILE *log = fopen(path, "a");
    va_list values;
    va_start(values, format);
    vfprintf(log, format, values);
    va_end(values);
    fclose(log);
}

// The reason is recorded, since a caller may swallow the error.
#define REQUIRE(condition, error) \
    if (!(condition)) \
        return record("{\"call\": \"refusal\", \"in\": \"%s\", \"needs\": \"%s\"}\n", __func__, #condition), error

static CUcontext current(void) { return depth ? stack[depth - 1] : NULL; }

static struct allocation *holding(CUdeviceptr address, size_t size) {
    struct allocation *found = allocations;
    while (found && !(found->start <= address && address + size <= found->start + found->size)) found = found->next;
    return found;
}

static CUcontext context_of(CUstream stream) {
    if (stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) return current();
    CUstream found = streams;
    while (found && found != stream) found = found->next;
    return found ? found->context : NULL;
}

// Devices and contexts

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char **text) { *text = "refused by the stand-in"; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }
CUresult cuDeviceGetCount(int *count) { *count = GPUS; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice gpu) { snprintf(name, size, "stand-in"); return CUDA_SUCCESS; }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice gpu) { *uuid = (CUuuid){{gpu}}; return CUDA_SUCCESS; }
CUresult cuMemGetInfo(size_t *free, size_t *total) { *free = *total = 1L << 36; return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *gpu, int number) {
    REQUIRE(0 <= number && number < GPUS, CUDA_ERROR_INVALID_DEVICE);
    *gpu = number;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? MAJOR : 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice gpu) { *context = &contexts[gpu]; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice gpu) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = current(); return CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context && depth < sizeof stack / sizeof *stack, CUDA_ERROR_INVALID_VALUE);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(current(), CUDA_ERROR_INVALID_CONTEXT);
    if (context) *context = current();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    depth -= depth > 0;
    return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *gpu) {
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT;  // This is how callers ask whether there is one.
    *gpu = current()->gpu;
    return CUDA_SUCCESS;
}

// Streams

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    REQUIRE(current(), CUDA_ERROR_INVALID_CONTEXT);
    *stream = malloc(sizeof **stream);
    **stream = (struct CUstream_st){current(), streams};
    streams = *stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    REQUIRE(context_of(stream), CUDA_ERROR_INVALID_HANDLE);
    stream->context = NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    REQUIRE(*context = context_of(stream), CUDA_ERROR_INVALID_HANDLE);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    REQUIRE(context_of(stream), CUDA_ERROR_INVALID_HANDLE);
    record("{\"call\": \"wait\", \"stream\": %lu}\n", stream);
    return CUDA_SUCCESS;
}

// Memory

CUresult cuMemAlloc(CUdeviceptr *start, size_t size) {
    REQUIRE(current(), CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
    struct allocation *made = malloc(sizeof *made);
    *made = (struct allocation){(CUdeviceptr)calloc(size, 1), size, current()->gpu, ++last_id, allocations};
    if (!(*start = made->start)) return free(made), CUDA_ERROR_OUT_OF_MEMORY;
    allocations = made;
    record("{\"call\": \"allocate\", \"address\": %llu, \"size\": %zu, \"gpu\": %d}\n", *start, size, made->gpu);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) {
    struct allocation **link = &allocations, *found;
    while (*link && (*link)->start != start) link = &(*link)->next;
    REQUIRE(found = *link, CUDA_ERROR_INVALID_VALUE);
    *link = found->next;
    free((void *)start), free(found);
    record("{\"call\": \"free\", \"address\": %llu}\n", start);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    struct allocation *found = holding(address, 1);
    if (!found) return CUDA_ERROR_NOT_FOUND;
    *start = found->start, *size = found->size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    struct allocation *found = holding(address, 1);
    if (!found) return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)value = found->gpu;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = address;
    else if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) *(uint64_t *)value = found->id;
    else REQUIRE(!attribute, CUDA_ERROR_NOT_SUPPORTED);
    return CUDA_SUCCESS;
}

static CUresult copy(const char *call, void *to, const void *from, CUdeviceptr on_gpu, size_t size, CUstream stream) {
    REQUIRE(context_of(stream), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(holding(on_gpu, size), CUDA_ERROR_INVALID_VALUE);
    memcpy(to, from, size);
    record("{\"call\": \"%s\", \"address\": %llu, \"size\": %zu, \"stream\": %lu}\n", call, on_gpu, size, stream);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return copy("upload", (void *)to, from, to, size, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy("download", to, (void *)from, from, size, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return cuMemcpyHtoDAsync(to, from, size, NULL); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return cuMemcpyDtoHAsync(to, from, size, NULL); }

// Kernels. A cubin is an ELF file, whose sections .nv.info* list attributes of its kernels.

enum { HAS_PAYLOAD = 4, PARAMETER_INFO = 0x17, REGISTER_COUNT = 0x2f };
struct attribute { uint8_t format, kind; uint16_t size; uint32_t payload[]; };

static Elf64_Shdr *section(char *image, const char *prefix, const char *name) {
    Elf64_Ehdr *header = (Elf64_Ehdr *)image;
    Elf64_Shdr *sections = (Elf64_Shdr *)(image + header->e_shoff);
    for (int k = 0; k < header->e_shnum; k++) {
        const char *found = image + sections[header->e_shstrndx].sh_offset + sections[k].sh_name;
        if (!strncmp(found, prefix, strlen(prefix)) && !strcmp(found + strlen(prefix), name)) return &sections[k];
    }
    return NULL;
}

static void read_attributes(CUkernel kernel, char *image, Elf64_Shdr *info) {
    for (char *at = image + info->sh_offset; at < image + info->sh_offset + info->sh_size;) {
        struct attribute *found = (struct attribute *)at;
        at += sizeof *found + (found->format == HAS_PAYLOAD ? found->size : 0);
        if (found->kind == REGISTER_COUNT) kernel->registers = MAX(kernel->registers, found->payload[1]);
        if (found->kind == PARAMETER_INFO) kernel->sizes[found->payload[1] & 0xffff] = found->payload[2] >> 18;
        kernel->parameters += found->kind == PARAMETER_INFO;
    }
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *options, void **values, unsigned count,
                           CUlibraryOption *more_options, void **more_values, unsigned more_count) {
    const Elf64_Ehdr *header = image;
    REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_CUDA, CUDA_ERROR_INVALID_IMAGE);
    int architecture = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
    REQUIRE(architecture == 10 * MAJOR, CUDA_ERROR_NO_BINARY_FOR_GPU);
    // The table of sections comes after their contents.
    size_t size = header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr);
    *library = malloc(sizeof **library);
    (*library)->image = memcpy(malloc(size), image, size);
    record("{\"call\": \"load\"}\n");
    return CUDA_SUCCESS;
}

// It frees nothing, because at exit numba-cuda unloads libraries that are unloaded already.
CUresult cuLibraryUnload(CUlibrary library) { return CUDA_SUCCESS; }

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    Elf64_Shdr *info = section(library->image, ".nv.info.", name);
    REQUIRE(info, CUDA_ERROR_NOT_FOUND);
    *kernel = calloc(1, sizeof **kernel);
    (*kernel)->name = strdup(name);
    read_attributes(*kernel, library->image, section(library->image, ".nv.info", ""));
    read_attributes(*kernel, library->image, info);
    return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel, CUdevice gpu) {
    *value = attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? kernel->registers : 0;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **parameters, void **extra) {
    CUkernel kernel = (CUkernel)function;
    REQUIRE(current() && context_of(launch->hStream) == current(), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(launch->gridDimY * launch->gridDimZ * launch->blockDimY * launch->blockDimZ == 1, CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(0 < launch->gridDimX && launch->gridDimX <= INT32_MAX, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(0 < launch->blockDimX && launch->blockDimX <= MAX_THREADS, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(launch->sharedMemBytes <= MAX_SHARED, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(launch->blockDimX * kernel->registers <= MAX_REGISTERS, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    record("{\"call\": \"launch\", \"kernel\": \"%s\", \"registers\": %d, \"gpu\": %d, \"stream\": %lu, \"grid\": %u, "
           "\"block\": %u, \"shared\": %u, \"parameters\": [", kernel->name, kernel->registers, current()->gpu,
           launch->hStream, launch->gridDimX, launch->blockDimX, launch->sharedMemBytes);
    // As the real driver does, it reads as many parameters, and as many bytes of each, as the cubin declares.
    for (int k = 0; k < kernel->parameters; k++) {
        uint64_t bits = 0;
        memcpy(&bits, parameters[k], MIN(kernel->sizes[k], sizeof bits));
        record("%s[%d, %lu]", k ? ", " : "", kernel->sizes[k], bits);
    }
    record("]}\n");
    return CUDA_SUCCESS;
}

static CUresult missing(void) { REQUIRE(0, CUDA_ERROR_NOT_SUPPORTED); }

// NVIDIA's Python packages ask for every function by its name without a version, which cuda.h's macros add.
#define OFFER(function) if (!strcmp(name, #function)) *address = function

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *address = missing;
    OFFER(cuInit); OFFER(cuDriverGetVersion); OFFER(cuGetErrorName); OFFER(cuGetErrorString); OFFER(cuGetProcAddress);
    OFFER(cuDeviceGet); OFFER(cuDeviceGetCount); OFFER(cuDeviceGetName); OFFER(cuDeviceGetUuid);
    OFFER(cuDeviceGetAttribute); OFFER(cuDevicePrimaryCtxRetain); OFFER(cuDevicePrimaryCtxRelease);
    OFFER(cuCtxGetCurrent); OFFER(cuCtxSetCurrent); OFFER(cuCtxPushCurrent); OFFER(cuCtxPopCurrent);
    OFFER(cuCtxGetDevice); OFFER(cuStreamCreate); OFFER(cuStreamDestroy); OFFER(cuStreamGetCtx);
    OFFER(cuStreamSynchronize); OFFER(cuMemGetInfo); OFFER(cuMemAlloc); OFFER(cuMemFree); OFFER(cuMemGetAddressRange);
    OFFER(cuPointerGetAttribute); OFFER(cuMemcpyHtoD); OFFER(cuMemcpyHtoDAsync); OFFER(cuMemcpyDtoH);
    OFFER(cuMemcpyDtoHAsync); OFFER(cuLibraryLoadData); OFFER(cuLibraryUnload); OFFER(cuLibraryGetKernel);
    OFFER(cuKernelGetAttribute); OFFER(cuLaunchKernelEx);
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}
