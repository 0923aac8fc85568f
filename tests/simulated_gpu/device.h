// What runtime.cpp offers to nccl.cpp and kernels.cpp: the queues of a process's simulated devices.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>

namespace simulated {

// Runs `work` on the stream's thread, after all that is queued there. Blocks only while the queue is full.
void enqueue(cudaStream_t stream, std::function<void()> work);

bool is_idle(cudaStream_t stream);

// A device-side assert. The queues are dropped, and from then on every call of the runtime fails.
void fail_device();
bool has_failed();

// What tests can ask about the process, through `simulated_gpu_backend.count`.
struct Counters {
  std::atomic<long> waits, bytes_to_host, contexts, aborts, cut_collectives, blocking_communicators;
};
extern Counters counters;

}  // namespace simulated
