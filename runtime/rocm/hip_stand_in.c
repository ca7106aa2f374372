// The part of the HIP runtime that IREE's `hip` driver calls, for one emulated device.
//
// The device's memory is shared with the process of worker.py, which gets each launch through a
// socket. All work is done before a call returns. A function ignores any arguments after those that
// it names.

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801, PAGE = 4096, NAME_BYTES = 1024 };

// emulator.py sets these.
char *padc_memory;
size_t padc_memory_bytes;
int padc_socket;
int padc_failed;  // The worker has ended. IREE is not told, and further launches do nothing.

// Memory is never used twice. Every bit starts out set, which is a NaN, so that an element that no
// kernel writes shows. The page before a block holds its size.
static int allocate(void **result, size_t size) {
  static atomic_size_t used;
  size_t whole = (size / PAGE + 2) * PAGE;
  if (size > padc_memory_bytes - used) return OUT_OF_MEMORY;
  size_t start = atomic_fetch_add(&used, whole);
  if (start + whole > padc_memory_bytes) return OUT_OF_MEMORY;
  *(size_t *)(padc_memory + start) = whole;
  *result = memset(padc_memory + start + PAGE, 0xFF, whole - PAGE);
  return SUCCESS;
}

static int release(char *memory) {
  if (memory) madvise(memory - PAGE, *(size_t *)(memory - PAGE), MADV_REMOVE);
  return SUCCESS;
}

#define DOES_NOTHING(name) int name(void) { return SUCCESS; }
#define REFUSES(name) int name(void) { return NOT_SUPPORTED; }
#define GIVES(name, type, value) int name(type *result) { *result = value; return SUCCESS; }
#define GIVES_HANDLE(name) GIVES(name, uintptr_t, 1)
#define FILLS(name, type) \
  int name(type *target, type pattern, size_t count) { \
    while (count--) *target++ = pattern; \
    return SUCCESS; \
  }
#define COPIES(name) \
  int name(void *target, const void *source, size_t size) { \
    memmove(target, source, size); \
    return SUCCESS; \
  }
#define FREES(name) int name(void *memory) { return release(memory); }
#define ALLOCATES(name) int name(void **result, size_t size) { return allocate(result, size); }

// The device.
DOES_NOTHING(hipInit) DOES_NOTHING(hipSetDevice) DOES_NOTHING(hipGetLastError)
GIVES(hipGetDeviceCount, int, 1) GIVES(hipDeviceGet, int, 0) GIVES(hipDeviceCanAccessPeer, int, 0)
GIVES(hipDeviceGetAttribute, int, 1 << 30)  // Each is a limit, or whether a feature is there.
GIVES_HANDLE(hipDevicePrimaryCtxRetain) GIVES_HANDLE(hipCtxGetCurrent)
DOES_NOTHING(hipDevicePrimaryCtxRelease) DOES_NOTHING(hipCtxSetCurrent)
DOES_NOTHING(hipCtxPushCurrent) DOES_NOTHING(hipCtxPopCurrent) REFUSES(hipDeviceEnablePeerAccess)
int hipDeviceGetName(char *name, int size) { strncpy(name, "emulator", size); return SUCCESS; }
int hipDeviceGetUuid(char *uuid) { memset(uuid, 0, 16); return SUCCESS; }
const char *hipGetErrorName(int error) {
  return error == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : "hipErrorNotSupported";
}
const char *hipGetErrorString(int error) {
  return error == OUT_OF_MEMORY ? "out of memory" : "the emulated device cannot do this";
}

// Streams and events.
GIVES_HANDLE(hipStreamCreateWithFlags) DOES_NOTHING(hipStreamDestroy)
DOES_NOTHING(hipStreamSynchronize) DOES_NOTHING(hipStreamWaitEvent)
GIVES_HANDLE(hipEventCreate) GIVES_HANDLE(hipEventCreateWithFlags) DOES_NOTHING(hipEventDestroy)
DOES_NOTHING(hipEventRecord) DOES_NOTHING(hipEventQuery) DOES_NOTHING(hipEventSynchronize)
REFUSES(hipEventElapsedTime) REFUSES(hipLaunchHostFunc)

// Memory.
ALLOCATES(hipMalloc) ALLOCATES(hipMallocManaged) ALLOCATES(hipHostMalloc)
ALLOCATES(hipMallocAsync) ALLOCATES(hipMallocFromPoolAsync)
FREES(hipFree) FREES(hipFreeAsync) FREES(hipHostFree)
COPIES(hipMemcpy) COPIES(hipMemcpyAsync) COPIES(hipMemcpyHtoDAsync)
FILLS(hipMemset, uint8_t) FILLS(hipMemsetAsync, uint8_t) FILLS(hipMemsetD8Async, uint8_t)
FILLS(hipMemsetD16Async, uint16_t) FILLS(hipMemsetD32Async, uint32_t)
DOES_NOTHING(hipHostRegister) DOES_NOTHING(hipHostUnregister) DOES_NOTHING(hipMemPrefetchAsync)
GIVES_HANDLE(hipMemPoolCreate) DOES_NOTHING(hipMemPoolDestroy) DOES_NOTHING(hipMemPoolTrimTo)
DOES_NOTHING(hipMemPoolSetAttribute) REFUSES(hipMemPoolGetAttribute)
int hipHostGetDevicePointer(void **result, void *host) { *result = host; return SUCCESS; }

// Graphs, which IREE uses only if it is asked to.
REFUSES(hipGraphCreate) REFUSES(hipGraphDestroy) REFUSES(hipGraphInstantiate)
REFUSES(hipGraphLaunch) REFUSES(hipGraphExecDestroy) REFUSES(hipGraphAddEmptyNode)
REFUSES(hipGraphAddKernelNode) REFUSES(hipGraphAddMemsetNode) REFUSES(hipGraphAddEventRecordNode)

// Kernels.
REFUSES(hipModuleLoadData) REFUSES(hipModuleGetGlobal) REFUSES(hipLaunchKernel)
GIVES(hipFuncGetAttribute, int, 0) DOES_NOTHING(hipFuncSetAttribute) FREES(hipModuleUnload)

// A module is a copy of its ELF file, which ends with the section headers.
int hipModuleLoadDataEx(void **module, const char *file) {
  uint64_t headers;
  uint16_t size_and_count[2];
  memcpy(&headers, file + 40, 8);
  memcpy(size_and_count, file + 58, 4);
  size_t size = headers + size_and_count[0] * size_and_count[1];
  int status = allocate(module, size);
  if (status == SUCCESS) memcpy(*module, file, size);
  return status;
}

struct kernel { void *module; char name[NAME_BYTES]; };

int hipModuleGetFunction(struct kernel **kernel, void *module, const char *name) {
  if (strlen(name) >= NAME_BYTES) return NOT_SUPPORTED;
  int status = allocate((void **)kernel, sizeof **kernel);
  if (status == SUCCESS) (*kernel)->module = module, strcpy((*kernel)->name, name);
  return status;
}

static void tell(const void *message, size_t size) {
  padc_failed |= send(padc_socket, message, size, MSG_NOSIGNAL) != (ssize_t)size;
}

static uint8_t hear(void) {
  uint8_t answer = 0;
  padc_failed |= !padc_failed && recv(padc_socket, &answer, 1, MSG_WAITALL) != 1;
  return answer;
}

// The worker answers with the size of each argument that it wants, and with 0 once it is done.
int hipModuleLaunchKernel(struct kernel *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                          unsigned by, unsigned bz, unsigned lds, void *stream, void **arguments) {
  uint64_t request[] = {(uintptr_t)kernel->module, (uintptr_t)kernel->name, gx, gy, gz, bx, by, bz};
  tell(request, sizeof request);
  for (uint8_t size; (size = hear());) tell(*arguments++, size);
  return SUCCESS;
}
