// The part of the CUDA runtime that a launcher uses. Kernels are C++ by the simulator's headers.
#include "device.h"

#define __global__
#define __launch_bounds__(...)
#define __shared__ __thread

typedef struct CUstream_st* cudaStream_t;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost = 2 };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };

cudaError_t cudaMallocAsync(void** block, size_t bytes, cudaStream_t);
cudaError_t cudaFreeAsync(void* block, cudaStream_t);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t allow_shared(void* kernel, int bytes);
cudaError_t run_grid(void (*call)(void*, void**), void* kernel, void** arguments,
                     const unsigned* grid, const unsigned* block, size_t shared, cudaStream_t);

namespace tcsched_code {
namespace {
namespace tc { using namespace ::tc; }
alignas(16) __thread unsigned char shared_memory[1 << 18];
}
}

template <class... P>
cudaError_t cudaFuncSetAttribute(void (*kernel)(P...), cudaFuncAttribute, int bytes) {
  return allow_shared((void*)kernel, bytes);
}

template <class... P>
struct Unpacking {
  template <int... I>
  static void call(void* kernel, void** arguments) {
    ((void (*)(P...))kernel)(*(P*)arguments[I]...);
  }
};

template <class... P>
cudaError_t cudaLaunchKernel(void (*kernel)(P...), dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  return run_grid(Unpacking<P...>::template call<__integer_pack(sizeof...(P))...>, (void*)kernel,
                  arguments, &grid.x, &block.x, shared, stream);
}
