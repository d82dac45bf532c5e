// What the launcher of an exported CUDA kernel is made of.

inline long long least(long long a, long long b) { return a < b ? a : b; }
inline long long greatest(long long a, long long b) { return a > b ? a : b; }

// Division rounds down, and a zero divisor gives 0.
inline long long quotient(long long a, long long b) {
  return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}
inline long long modulo(long long a, long long b) { return b ? a - b * quotient(a, b) : 0; }

// A number goes to the device as an argument, so a graph that captures the call keeps its value.
template <class T>
__global__ void put(T* place, T value) {
  *place = value;
}

// What the kernels say of the first check that fails. A negative number is an overflow.
struct Report {
  int check, unused;
  long long value;
};

// One call's work on a stream. After a failure it queues nothing more.
template <int BLOCKS>
class Queue {
 public:
  explicit Queue(cudaStream_t stream) : stream_(stream) {}

  bool is_sound() const { return error_ == cudaSuccess; }

  // In whole 4-byte words, which an atomic update of a narrow element rewrites.
  void* allocate(long long bytes) {
    void* block = nullptr;
    if (is_sound() && bytes > 0) error_ = cudaMallocAsync(&block, (bytes + 3) / 4 * 4, stream_);
    if (is_sound() && block) blocks_[count_++] = block;
    return block;
  }

  template <class T>
  void* holding(T value) {
    void* place = allocate(sizeof value);
    void* arguments[] = {&place, &value};
    launch(put<T>, 1, 1, 1, dim3(1), 0, arguments);
    return place;
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), long long x, long long y, long long z, dim3 block,
              int shared, void** arguments) {
    if (x <= 0 || y <= 0 || z <= 0) return;
    if (is_sound() && shared)
      error_ = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    // A count that is too large must not wrap into one that CUDA accepts.
    const long long top = 0xffffffff;
    const dim3 grid(least(x, top), least(y, top), least(z, top));
    if (is_sound()) error_ = cudaLaunchKernel(kernel, grid, block, arguments, shared, stream_);
  }

  // Waits for the kernels and reads their report's check, unless a graph is capturing them.
  int failed_check(const void* fault) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    int word = 0;
    if (is_sound()) error_ = cudaStreamIsCapturing(stream_, &capture);
    if (!is_sound() || capture != cudaStreamCaptureStatusNone) return 0;
    error_ = cudaMemcpyAsync(&word, fault, sizeof word, cudaMemcpyDeviceToHost, stream_);
    if (is_sound()) error_ = cudaStreamSynchronize(stream_);
    return word;
  }

  int finish(const void* fault) {
    const int check = fault ? failed_check(fault) : 0;
    while (count_) {
      const cudaError_t error = cudaFreeAsync(blocks_[--count_], stream_);
      if (is_sound()) error_ = error;
    }
    if (is_sound()) return !check ? TCSCHED_OK : check < 0 ? TCSCHED_OVERFLOW : TCSCHED_BAD_SUBSCRIPT;
    return error_ == cudaErrorMemoryAllocation ? TCSCHED_NO_MEMORY : TCSCHED_CUDA_ERROR;
  }

 private:
  cudaStream_t stream_;
  cudaError_t error_ = cudaSuccess;
  void* blocks_[BLOCKS + 1];
  int count_ = 0;
};
