// A stand-in for NVIDIA's driver library, with two devices, so that the real cuda-bindings and
// pycuda can be driven with no GPU. It insists on the right context, and logs calls on stdout.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <string>
#include <vector>

typedef long long word;
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700 };
enum { NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_IMPLICIT = 906, LEGACY = 1, RELAXED = 2 };
struct Module { word context; bool loaded, running; };
struct Function { std::string name; Module* module; int most_shared; };
struct Block { size_t size; word context; };

static thread_local std::vector<word> contexts;  // context 100 + n is the primary one of device n
static thread_local word capturing, captured;
static thread_local int mode, capture_mode;
static std::vector<Module*> running;
static std::map<word, Block> blocks;
static std::recursive_mutex lock;
static float now;  // in milliseconds: each launch takes 0.05
static int fault;
static int endless;  // the device never gets through its work, so whatever waits for it hangs
const int NOT_READY = 600;

static void note(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vprintf(format, values);
  putchar('\n');
  fflush(stdout);
}
static word current() { return contexts.empty() ? 0 : contexts.back(); }
static word owner(word address) {
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return 0;
  --after;
  return address < after->first + (word)after->second.size ? after->second.context : 0;
}
#define ENTER std::lock_guard<std::recursive_mutex> guard(lock); \
  if (!current()) return INVALID_CONTEXT; \
  if (fault) return fault
#define UNSAFE if (capturing && capture_mode != RELAXED && mode != RELAXED) return CAPTURE_UNSUPPORTED

extern "C" {
int cuGetProcAddress_v2(const char* name, void** found, int, word, void*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *found = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*found) *found = dlsym(self, name);
  return 0;
}
int cuInit(unsigned) { note("init"); return 0; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuGetErrorString(int error, const char** text) {
  *text = error == ILLEGAL_ADDRESS ? "ILLEGAL_ADDRESS" : "error";
  return 0;
}
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "Fake %d", device);
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  std::map<int, int> known = {{75, 9 - device}, {76, 0},      {16, 132},  {97, 232448},
                              {81, 233472},     {39, 2048},   {38, 1000}, {1, 1024},
                              {8, 49152},       {10, 32},     {12, 65536}, {106, 32},
                              {115, !device}};  // device 1 has no memory pools
  // As in FAKE_GPU_1="76=3 97=49152", which gives device 1 other values for these attributes.
  const char* changes = getenv(device ? "FAKE_GPU_1" : "FAKE_GPU_0");
  for (int key, other, used; changes && sscanf(changes, "%d=%d%n", &key, &other, &used) == 2;) {
    known[key] = other;
    changes += used;
  }
  *value = known[attribute];
  return 0;
}
int cuDevicePrimaryCtxRetain(word* context, int device) {
  note("retain %d", device);
  *context = 100 + device;
  return 0;
}
int cuCtxCreate_v4(word* context, void*, unsigned, int device) {
  contexts.push_back(*context = 200 + device);
  return 0;
}
int cuCtxPushCurrent_v2(word context) { contexts.push_back(context); return 0; }
int cuCtxPopCurrent_v2(word* context) {
  if (!current()) return INVALID_CONTEXT;
  *context = current();
  contexts.pop_back();
  return 0;
}
int cuCtxGetCurrent(word* context) { *context = current(); return 0; }
int cuCtxGetDevice(int* device) { *device = current() % 100; return current() ? 0 : INVALID_CONTEXT; }

int cuModuleLoadData(Module** module, const char* image) {
  ENTER;
  UNSAFE;
  *module = new Module{current(), true, false};
  return memcmp(image, "\177ELF", 4) ? INVALID_VALUE : 0;
}
int cuModuleLoadDataEx(Module** module, const char* image) { return cuModuleLoadData(module, image); }
int cuModuleUnload(Module* module) {
  ENTER;
  UNSAFE;
  note(module->running || !module->loaded || module->context != current() ? "bad unload" : "unload");
  module->loaded = false;
  return 0;
}
int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  ENTER;
  *function = new Function{name, module, 49152};
  return 0;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  ENTER;
  function->most_shared = value;
  return attribute == 8 ? 0 : INVALID_VALUE;
}
int cuFuncSetBlockShape() { return 0; }

// It knows three kernels: fill, twice(float* y, float* x) over the whole grid, and crash.
int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned u, unsigned v,
                   unsigned w, unsigned shared, word stream, word** pointers, void** extra) {
  ENTER;
  if (function->module->context != current()) return INVALID_CONTEXT;
  if (!function->module->loaded) return INVALID_VALUE;
  if ((int)shared > function->most_shared) return INVALID_VALUE;
  if (capturing && stream == capturing) return ++captured, 0;
  auto argument = [&](int n) { return pointers ? *pointers[n] : ((word*)extra[1])[n]; };
  if (function->name == "pause_stream") return 0;
  note("launch %s %u,%u,%u %u,%u,%u shared=%u stream=%lld context=%lld", function->name.c_str(), x,
       y, z, u, v, w, shared, stream, current());
  now += 0.05f;
  function->module->running = true;
  running.push_back(function->module);
  if (function->name == "crash" || owner(argument(0)) != current()) {
    fault = ILLEGAL_ADDRESS;
  } else if (function->name == "fill") {
    word bits = argument(1), size = argument(2);
    for (word i = 0; i < argument(3); i++) memcpy((char*)argument(0) + i * size, &bits, size);
  } else {
    for (unsigned i = 0; i < x * y * z * u * v * w; i++)
      ((float*)argument(0))[i] = 2 * ((float*)argument(1))[i];
  }
  return 0;
}

int cuMemAlloc_v2(word* address, size_t size) {
  ENTER;
  if (size > 1 << 30) return OUT_OF_MEMORY;
  blocks[*address = (word)malloc(size)] = {size, current()};
  note("allocate");
  return 0;
}
int cuMemFree_v2(word address) {
  ENTER;
  note("free");
  return blocks.erase(address) ? 0 : INVALID_VALUE;
}
int cuMemAllocAsync(word* address, size_t size, word) {
  return current() % 100 ? NOT_SUPPORTED : cuMemAlloc_v2(address, size);
}
int cuMemFreeAsync(word address, word stream) {
  UNSAFE;
  if (stream <= LEGACY && capturing == 78) note("spoilt");
  return current() % 100 ? NOT_SUPPORTED : cuMemFree_v2(address);
}
int cuPointerGetAttribute(int* value, int attribute, word address) {
  ENTER;
  *value = owner(address) % 100;
  return attribute == 9 && owner(address) ? 0 : INVALID_VALUE;
}
static int copy(word target, word source, size_t size, bool to_device, bool from_device) {
  ENTER;
  if (endless && to_device != from_device) abort();
  if (to_device != !!owner(target + size - 1) || from_device != !!owner(source + size - 1))
    return INVALID_VALUE;
  memcpy((void*)target, (void*)source, size);
  return 0;
}
int cuMemcpyHtoD_v2(word to, word from, size_t size) { return copy(to, from, size, 1, 0); }
int cuMemcpyDtoH_v2(word to, word from, size_t size) { return copy(to, from, size, 0, 1); }
int cuMemcpyHtoDAsync_v2(word to, word from, size_t size) { return copy(to, from, size, 1, 0); }
int cuMemcpyDtoHAsync_v2(word to, word from, size_t size) { return copy(to, from, size, 0, 1); }
int cuMemcpyDtoDAsync_v2(word to, word from, size_t size) { return copy(to, from, size, 1, 1); }

static int finish() {
  if (endless) abort();
  for (Module* module : running) module->running = false;
  running.clear();
  return 0;
}
int cuThreadExchangeStreamCaptureMode(int* other) { std::swap(mode, *other); return 0; }
// Stream 78 is a blocking one.
int cuStreamCreate(word* stream, unsigned flags) { ENTER; *stream = flags ? 77 : 78; return 0; }
int cuStreamDestroy_v2(word) { ENTER; return 0; }
int cuStreamSynchronize(word stream) { ENTER; UNSAFE; note("wait %lld", stream); return finish(); }
int cuStreamQuery(word) { ENTER; UNSAFE; return endless ? NOT_READY : 0; }
int cuEventQuery(float*) { ENTER; return endless ? NOT_READY : 0; }
void set_endless(int value) { endless = value; }
int cuStreamWaitEvent(word stream, float*, unsigned) { ENTER; note("follow %lld", stream); return 0; }
int cuStreamIsCapturing(word stream, int* status) {
  ENTER;
  *status = stream && stream == capturing;
  return stream <= LEGACY && capturing == 78 ? CAPTURE_IMPLICIT : 0;
}
int cuStreamBeginCapture_v2(word stream, int how) {
  ENTER;
  capturing = stream, capture_mode = how, captured = 0;
  return 0;
}
int cuStreamEndCapture(word, word* graph) { ENTER; capturing = 0; *graph = captured + 1; return 0; }
int cuGraphInstantiateWithFlags(word* ready, word graph, word) { ENTER; *ready = graph; return 0; }
int cuGraphLaunch(word ready, word) { ENTER; now += 0.05f * (ready - 1); return 0; }
int cuGraphDestroy(word) { ENTER; return 0; }
int cuGraphExecDestroy(word) { ENTER; return 0; }
int cuEventCreate(float** event, unsigned) { ENTER; *event = new float; return 0; }
int cuEventDestroy_v2(float* event) { ENTER; delete event; return 0; }
int cuEventRecord(float* event, word stream) { ENTER; note("record %lld", stream); *event = now; return 0; }
int cuEventSynchronize(float*) { ENTER; return finish(); }
int cuEventElapsedTime_v2(float* time, float* start, float* end) { ENTER; *time = *end - *start; return 0; }
}
