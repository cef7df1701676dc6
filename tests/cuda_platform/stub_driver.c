/* A libcuda for an H100 that runs nothing. It prints each launch as a line of JSON, and refuses
 * what CUDA's documentation says that the real one refuses. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

#define MOST_SHARED 232448
#define REQUIRE(condition) \
  if (!(condition)) return broken = #condition, CUDA_ERROR_INVALID_VALUE

typedef struct {
  char *name;
  unsigned shared; /* what the kernel may use: 48 KiB, until it opts in to more */
} Function;

static const char *broken = "";

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = broken, 0; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)1, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return *value = 0, 0; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = 0, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice _) { return cuCtxGetCurrent(context); }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  switch (name) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = MOST_SHARED, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return *value = 233472, 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 132, 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = 9, 0;
    default: return *value = 0, 0;
  }
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  REQUIRE(memcmp(image, "\177ELF", 4) == 0);
  return *module = (CUmodule)1, 0;
}

CUresult cuModuleGetFunction(CUfunction *handle, CUmodule module, const char *name) {
  Function *function = malloc(sizeof *function);
  *function = (Function){strdup(name), 48 * 1024};
  return *handle = (CUfunction)function, 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
  return *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  REQUIRE(name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  REQUIRE(value <= MOST_SHARED);
  return ((Function *)function)->shared = value, 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer) {
  return *(CUdeviceptr *)value = pointer, 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const unsigned bytes_of[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  unsigned row = box[0] * bytes_of[type];
  REQUIRE(1 <= rank && rank <= 5);
  REQUIRE((uintptr_t)address % 16 == 0);
  REQUIRE(row % 16 == 0);
  REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row <= 16u << swizzle);
  for (unsigned axis = 0; axis < rank; axis++) {
    REQUIRE(1 <= sizes[axis] && sizes[axis] <= 1ull << 32);
    REQUIRE(1 <= box[axis] && box[axis] <= 256);
    REQUIRE(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
  }
  printf("{\"descriptor\": %u}\n", rank);
  return fflush(stdout), 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction handle, void **arguments,
                          void **extra) {
  Function *function = (Function *)handle;
  int dependent = 0;
  REQUIRE(launch->blockDimX * launch->blockDimY * launch->blockDimZ <= 1024);
  REQUIRE(launch->gridDimY <= 65535 && launch->gridDimZ <= 65535);
  REQUIRE(launch->sharedMemBytes <= function->shared);
  for (unsigned index = 0; index < launch->numAttrs; index++)
    dependent |= launch->attrs[index].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  printf("{\"kernel\": \"%s\", \"programs\": %u, \"dependent\": %d}\n", function->name,
         launch->gridDimX * launch->gridDimY * launch->gridDimZ, dependent);
  return fflush(stdout), 0;
}
