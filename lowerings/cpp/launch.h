// What plans need at run time, on the CUDA driver and AOTInductor's C interface alone.

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace inductor_ext {
namespace {

void check(CUresult result, const char* doing) {
  if (result != CUDA_SUCCESS) {
    const char* text = nullptr;
    cuGetErrorString(result, &text);
    throw std::runtime_error(std::string("inductor_ext: ") + doing + " failed: " + (text ? text : "unknown error"));
  }
}

// Python's `//` and `%`.
inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }

inline bool is_aligned(const char* address, uintptr_t to) { return reinterpret_cast<uintptr_t>(address) % to == 0; }

struct Tensor {
  char* data;
  int64_t *sizes, *strides;

  explicit Tensor(AtenTensorHandle handle) {
    void* address;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(handle, &address));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(handle, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(handle, &strides));
    data = static_cast<char*>(address);
  }
};

// The card that a tensor is on, and its current stream.
struct Card {
  int32_t type, index;
  CUcontext context;
  CUstream stream;

  explicit Card(AtenTensorHandle handle) {
    void* current;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(handle, &type));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(handle, &index));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &current));
    stream = static_cast<CUstream>(current);
    check(cuCtxGetCurrent(&context), "finding the CUDA context");
    if (context == nullptr) {  // a new thread has none yet
      CUdevice device;
      check(cuDeviceGet(&device, index), "finding the card");
      check(cuDevicePrimaryCtxRetain(&context, device), "opening the CUDA context");
      check(cuCtxSetCurrent(context), "opening the CUDA context");
    }
  }
};

// Buffers of these sizes in bytes, in one block. Torch's allocator reuses it only behind the stream's launches.
template <size_t Count>
class Workspace {
 public:
  Workspace(const Card& card, const std::array<int64_t, Count>& sizes) {
    constexpr int64_t grain = 512, unit = 1;
    int64_t total = 0;
    for (size_t number = 0; number < Count; ++number) {
      offsets_[number] = total;
      total += (sizes[number] + grain - 1) / grain * grain;
    }
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch_empty_strided(1, &total, &unit, aoti_torch_dtype_uint8(), card.type, card.index, &block_));
    data_ = Tensor(block_).data;
  }
  Workspace(const Workspace&) = delete;
  ~Workspace() { aoti_torch_delete_tensor_object(block_); }

  char* operator[](size_t number) const { return data_ + offsets_[number]; }

 private:
  AtenTensorHandle block_;
  char* data_;
  std::array<int64_t, Count> offsets_;
};

// A TMA descriptor. Sizes come outermost first, as in torch, and strides are in elements.
template <size_t Rank>
CUtensorMap tensor_map(
    char* address,
    int element,
    int64_t itemsize,
    int swizzle,
    const std::array<int64_t, Rank>& box,
    const std::array<int64_t, Rank>& shape,
    const std::array<int64_t, Rank>& strides) {
  cuuint32_t box_sizes[Rank], steps[Rank];
  cuuint64_t sizes[Rank], byte_strides[Rank];
  int64_t last_byte = 0;
  for (size_t dim = 0; dim < Rank; ++dim) {
    const size_t reversed = Rank - 1 - dim;
    box_sizes[reversed] = box[dim];
    steps[reversed] = 1;
    sizes[reversed] = shape[dim];
    byte_strides[reversed] = strides[dim] * itemsize;
    last_byte += (shape[dim] - 1) * strides[dim] * itemsize;
  }
  CUtensorMap map;
  check(
      cuTensorMapEncodeTiled(
          &map,
          static_cast<CUtensorMapDataType>(element),
          Rank,
          address,
          sizes,
          byte_strides + 1,
          box_sizes,
          steps,
          CU_TENSOR_MAP_INTERLEAVE_NONE,
          static_cast<CUtensorMapSwizzle>(swizzle),
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing a tensor for TMA");
  // Drivers up to CUDA 13.1 set a bit that is wrong for tensors under 128 KiB. Newer Tritons clear it too.
  int version;
  check(cuDriverGetVersion(&version), "reading the driver's version");
  if (version <= 13010 && last_byte + 1 < 128 * 1024) {
    map.opaque[1] &= ~(uint64_t{1} << 21);
  }
  return map;
}

class Kernel {
 public:
  Kernel(const char* name, const char* cubin, int threads, int shared_memory)
      : name_(name), cubin_(cubin), threads_(threads), shared_memory_(shared_memory) {}

  template <typename... Arguments>
  void launch(const Card& card, int64_t grid, Arguments&&... arguments) {
    void* addresses[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
    if (grid > 0) {
      check(
          cuLaunchKernel(loaded(card), grid, 1, 1, threads_, 1, 1, shared_memory_, card.stream, addresses, nullptr),
          name_);
    }
  }

 private:
  CUfunction loaded(const Card& card) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (auto found = functions_.find(card.context); found != functions_.end()) {
      return found->second;
    }
    CUmodule module;
    CUfunction function;
    check(cuModuleLoadData(&module, cubin_), "loading a kernel, which runs only on the kind of card that packaged it,");
    check(cuModuleGetFunction(&function, module, name_), name_);
    if (shared_memory_ > 48 * 1024) {
      check(cuFuncSetCacheConfig(function, CU_FUNC_CACHE_PREFER_SHARED), name_);
      check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_memory_), name_);
    }
    return functions_[card.context] = function;
  }

  const char *name_, *cubin_;
  int threads_, shared_memory_;
  std::mutex mutex_;
  std::map<CUcontext, CUfunction> functions_;
};

// Among the plans that it is offered, finds the first whose shape bucket is nearest to the call's.
class Nearest {
 public:
  int plan = -1;

  Nearest(int64_t matrices, int64_t queries, int64_t keys) : own_{bits(matrices), bits(queries), bits(keys)} {}

  bool is_nearer(const std::array<int, 3>& bucket) const { return distance(bucket) < least_; }

  void take(int number, const std::array<int, 3>& bucket) {
    plan = number;
    least_ = distance(bucket);
  }

 private:
  static int bits(int64_t size) { return size > 1 ? 64 - __builtin_clzll(size - 1) : 0; }

  int distance(const std::array<int, 3>& bucket) const {
    int total = 0;
    for (size_t dim = 0; dim < 3; ++dim) {
      total += (bucket[dim] - own_[dim]) * (bucket[dim] - own_[dim]);
    }
    return total;
  }

  std::array<int, 3> own_;
  int least_ = std::numeric_limits<int>::max();
};

[[noreturn]] inline void refuse(int64_t queries, int64_t keys) {
  throw std::runtime_error(
      "inductor_ext: the package's attention cannot run on " + std::to_string(queries) + " queries and " +
      std::to_string(keys) + " keys. It needs a key, and masks and biases that are as long as they are.");
}

}  // namespace
}  // namespace inductor_ext
