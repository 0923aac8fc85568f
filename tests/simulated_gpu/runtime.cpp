// The CUDA runtime, with as much of the driver and of NVML as torch asks for.
//
// Device memory is host memory. Each stream is a queue with a thread of its own, so the host runs ahead of it, and
// only events order one stream against another.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "device.h"

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

struct CUstream_st {
  int device;
  // The first entry stays here while it runs.
  std::deque<std::function<void()>> queue;
  long queued = 0, finished = 0;
  bool has_thread = false;
  std::condition_variable has_work;
};

// One recording of an event. Recording the event again does not affect those who wait for this one.
struct Recording {
  bool reached = false;
  Clock::time_point time;
};

struct CUevent_st {
  std::shared_ptr<Recording> last;
};

namespace {

constexpr int kInstalled = 4;
constexpr size_t kMemory = size_t{2} << 30;
// As on hardware, a launch blocks once about this many are waiting.
constexpr size_t kQueueLength = 1024;
constexpr int kPinned = -1, kPageable = -2;

struct Allocation {
  size_t size;
  int device;
};

struct State {
  std::mutex mutex;
  std::condition_variable progress;
  std::vector<CUstream_st*> streams;
  CUstream_st* default_streams[kInstalled] = {};
  std::map<const char*, Allocation> allocations;
  size_t used[kInstalled] = {};
};

// Never destroyed, since the streams' threads outlive main().
State& state = *new State;
std::atomic<pid_t> initialized_in;
std::atomic<bool> failed;
std::atomic<bool> has_context[kInstalled];
thread_local int current_device;
thread_local cudaError_t last_error;

cudaError_t report(cudaError_t error) { return error == cudaSuccess ? error : last_error = error; }

int visible_devices() {
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  if (!listed) return kInstalled;
  std::istringstream words(listed);
  int count = 0, index;
  for (; words >> index && index >= 0 && index < kInstalled; words.ignore()) count++;
  return count;
}

// The first call ties CUDA to this process. Its forks cannot use it.
cudaError_t initialize() {
  pid_t nobody = 0;
  initialized_in.compare_exchange_strong(nobody, getpid());
  if (initialized_in != getpid()) return report(cudaErrorInitializationError);
  return report(visible_devices() ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t status() { return report(failed ? cudaErrorAssert : cudaSuccess); }

// For the calls that need a context on the current device, which on hardware costs hundreds of megabytes.
cudaError_t enter_context() {
  if (cudaError_t error = initialize()) return error;
  if (!has_context[current_device].exchange(true)) simulated::counters.contexts++;
  return status();
}

#define REQUIRE(call) \
  if (cudaError_t error = call) return error

// These four are called with the mutex held.

CUstream_st* new_stream() { return state.streams.emplace_back(new CUstream_st{current_device}); }

CUstream_st& resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return *stream;
  auto& own = state.default_streams[current_device];
  return *(own ? own : own = new_stream());
}

void drain(Lock& lock, CUstream_st& stream) {
  state.progress.wait(lock, [&, target = stream.queued] { return failed || stream.finished >= target; });
}

int device_of(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  auto after = state.allocations.upper_bound(address);
  if (after == state.allocations.begin()) return kPageable;
  auto& [start, allocation] = *--after;
  return address < start + allocation.size ? allocation.device : kPageable;
}

void work_off(CUstream_st* stream) {
  current_device = stream->device;
  Lock lock(state.mutex);
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    auto work = std::move(stream->queue.front());
    lock.unlock();
    if (!failed) work();
    work = nullptr;
    lock.lock();
    stream->queue.pop_front();
    stream->finished++;
    state.progress.notify_all();
  }
}

// For work that cannot block. On an idle stream that saves waking its thread.
void run_in_order(cudaStream_t stream, std::function<void()> work) {
  simulated::is_idle(stream) ? work() : simulated::enqueue(stream, std::move(work));
}

void await(const std::shared_ptr<Recording>& recording) {
  Lock lock(state.mutex);
  state.progress.wait(lock, [&] { return failed || !recording || recording->reached; });
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  REQUIRE(enter_context());
  Lock lock(state.mutex);
  if (device != kPinned && state.used[device] + size > kMemory) return report(cudaErrorMemoryAllocation);
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*pointer == MAP_FAILED) return report(cudaErrorMemoryAllocation);
  state.allocations[static_cast<char*>(*pointer)] = {size, device};
  if (device != kPinned) state.used[device] += size;
  return cudaSuccess;
}

int succeed() { return 0; }

}  // namespace

namespace simulated {

Counters counters;

void enqueue(cudaStream_t handle, std::function<void()> work) {
  Lock lock(state.mutex);
  auto& stream = resolve(handle);
  state.progress.wait(lock, [&] { return failed || stream.queue.size() < kQueueLength; });
  stream.queue.push_back(std::move(work));
  stream.queued++;
  if (!std::exchange(stream.has_thread, true)) std::thread(work_off, &stream).detach();
  stream.has_work.notify_one();
}

bool is_idle(cudaStream_t stream) {
  Lock lock(state.mutex);
  return resolve(stream).queue.empty();
}

void fail_device() {
  Lock lock(state.mutex);
  failed = true;
  state.progress.notify_all();
}

bool has_failed() { return failed; }

}  // namespace simulated

// `torch.cuda._sleep`, with which tests make the default stream slow. The clock runs at 1 GHz.
namespace at::cuda {
void sleep(int64_t cycles) {
  simulated::enqueue(nullptr, [=] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles)); });
}
}  // namespace at::cuda

extern "C" {

simulated::Counters* simulated_counters() { return &simulated::counters; }

// The build sends every function of CUDA's and NCCL's that is not written out to this one.
int simulated_unsupported(const char* name) {
  fprintf(stderr, "The simulated GPUs lack %s.\n", name);
  return report(cudaErrorNotSupported);
}

// --- Devices ---

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return initialize();
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return initialize();
}

cudaError_t cudaSetDevice(int device) {
  REQUIRE(initialize());
  if (device < 0 || device >= visible_devices()) return report(cudaErrorInvalidDevice);
  current_device = device;
  enter_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->uuid.bytes[0] = device;
  properties->major = 8;
  properties->totalGlobalMem = kMemory;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return initialize();
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrClockRate ? 1'000'000 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  REQUIRE(enter_context());
  simulated::counters.waits++;
  Lock lock(state.mutex);
  for (auto* stream : std::vector(state.streams))
    if (stream->device == current_device) drain(lock, *stream);
  return status();
}

// --- Errors ---

cudaError_t cudaPeekAtLastError() { return failed ? cudaErrorAssert : last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    default: return "operation not supported";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return error == cudaErrorAssert ? "cudaErrorAssert" : "cudaError"; }

// --- Memory ---

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, current_device); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, kPinned); }

// Freeing waits for the device, as on hardware.
cudaError_t cudaFree(void* pointer) {
  REQUIRE(cudaDeviceSynchronize());
  Lock lock(state.mutex);
  if (auto freed = state.allocations.extract(static_cast<char*>(pointer))) {
    auto [size, device] = freed.mapped();
    if (device != kPinned) state.used[device] -= size;
    munmap(pointer, size + 1);
  }
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  REQUIRE(enter_context());
  *total = kMemory;
  *free = kMemory - state.used[current_device];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  REQUIRE(initialize());
  Lock lock(state.mutex);
  int device = device_of(pointer);
  *attributes = {};
  attributes->device = device;
  attributes->type = device == kPageable ? cudaMemoryTypeUnregistered
                     : device == kPinned ? cudaMemoryTypeHost
                                         : cudaMemoryTypeDevice;
  return cudaSuccess;
}

// A device cannot reach pageable memory. A copy from there is staged at once, and a copy to there blocks the host.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  REQUIRE(enter_context());
  Lock lock(state.mutex);
  int target = device_of(to), source = device_of(from);
  if (target < 0 && source >= 0) simulated::counters.bytes_to_host += size;
  if (target == kPageable) {
    simulated::counters.waits++;
    drain(lock, resolve(stream));
  }
  lock.unlock();
  if (target == kPageable || simulated::is_idle(stream)) {
    memmove(to, from, size);
  } else if (source == kPageable) {
    std::string staged(static_cast<const char*>(from), size);
    simulated::enqueue(stream, [to, staged] { staged.copy(static_cast<char*>(to), staged.size()); });
  } else {
    simulated::enqueue(stream, [=] { memmove(to, from, size); });
  }
  return status();
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  REQUIRE(cudaMemcpyAsync(to, from, size, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  REQUIRE(enter_context());
  run_in_order(stream, [=] { memset(to, value, size); });
  return cudaSuccess;
}

// --- Streams ---

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  REQUIRE(enter_context());
  Lock lock(state.mutex);
  *stream = new_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  REQUIRE(enter_context());
  return report(simulated::is_idle(stream) ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  REQUIRE(enter_context());
  simulated::counters.waits++;
  Lock lock(state.mutex);
  drain(lock, resolve(stream));
  return status();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  REQUIRE(enter_context());
  Lock lock(state.mutex);
  auto recording = event->last;
  if (!recording || recording->reached) return cudaSuccess;
  lock.unlock();
  simulated::enqueue(stream, [recording] { await(recording); });
  return cudaSuccess;
}

// There are no CUDA graphs, so nothing is ever being captured.

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* capture) {
  return *capture = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* capture, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, capture);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

// --- Events ---

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  REQUIRE(enter_context());
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  REQUIRE(enter_context());
  auto recording = std::make_shared<Recording>();
  {
    Lock lock(state.mutex);
    event->last = recording;
  }
  run_in_order(stream, [recording] {
    Lock lock(state.mutex);
    *recording = {true, Clock::now()};
    state.progress.notify_all();
  });
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  REQUIRE(initialize());
  REQUIRE(status());
  Lock lock(state.mutex);
  return report(!event->last || event->last->reached ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  REQUIRE(initialize());
  simulated::counters.waits++;
  await(event->last);
  return status();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  REQUIRE(cudaEventQuery(start));
  REQUIRE(cudaEventQuery(end));
  *milliseconds = std::chrono::duration<float, std::milli>(end->last->time - start->last->time).count();
  return cudaSuccess;
}

// --- The driver and NVML. torch looks up many of their functions, and needs answers from these few. ---

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* own = dlsym(RTLD_DEFAULT, name);
  *function = own ? own : reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0, *active = has_context[device];
  return 0;
}

int cuCtxGetCurrent(void** context) { return *context = &state, 0; }

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = kInstalled, 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void**) { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return *count = 0, 0; }

}  // extern "C"
