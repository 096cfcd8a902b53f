// Stands for libcuda.so.1. It hands each launch to Python, and writes what describes a tensor into its descriptor.

#include <cuda.h>
#include <stdint.h>
#include <string.h>

int (*on_launch)(void* image, unsigned grid, unsigned threads, unsigned shared, void* stream, void** parameters);
static _Thread_local CUcontext current;
static struct { CUfunction function; int bytes; } allowances[256];
static int allowed;

int32_t aoti_torch_get_current_cuda_stream(int32_t index, void** stream) { *stream = (void*)7; return 0; }

CUresult cuGetErrorString(CUresult error, const char** text) { *text = "the stand-in refuses"; return 0; }
CUresult cuDriverGetVersion(int* version) { *version = 13020; return 0; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { *device = 0; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { *context = (CUcontext)1; return 0; }
CUresult cuCtxGetCurrent(CUcontext* context) { *context = current; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return 0; }
CUresult cuCtxGetDevice(CUdevice* device) { *device = 0; return 0; }
CUresult cuCtxGetLimit(size_t* value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr at) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) { *status = 0; return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return 0; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  return current ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)module;
  return 0;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = 227 * 1024;
  return 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  allowances[allowed].function = function;
  allowances[allowed++].bytes = value;
  return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                        unsigned threads_z, unsigned shared, CUstream stream, void** parameters, void** extra) {
  int room = 48 * 1024;
  for (int n = 0; n < allowed; ++n) room = allowances[n].function == function ? allowances[n].bytes : room;
  if (shared > room || y * z * threads_y * threads_z != 1 || extra) return CUDA_ERROR_INVALID_VALUE;
  return on_launch(function, x, threads, shared, stream, parameters);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void** extra) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (c->numAttrs) return CUDA_ERROR_INVALID_VALUE;
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, c->hStream, parameters, extra);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || (uintptr_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
  memset(map, 0, sizeof *map);
  map->opaque[0] = (uint64_t)address;
  map->opaque[15] = type | rank << 8 | interleave << 12 | swizzle << 16 | promotion << 20 | fill << 24;
  for (unsigned dim = 0; dim < rank; ++dim) {
    map->opaque[2 + dim] = sizes[dim] << 32 | box[dim] << 8 | steps[dim];
    map->opaque[8 + dim] = dim + 1 < rank ? strides[dim] : 0;
  }
  return 0;
}
