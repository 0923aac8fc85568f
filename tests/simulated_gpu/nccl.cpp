// NCCL. A collective is an entry in a stream's queue, which ends once every rank's stream has come to it.
//
// Ranks exchange data as files in $SIMULATED_GPU_MAIL. As between the GPUs of one machine, nobody notices that a peer
// has died, and ranks that disagree about a collective wait for ever. An abort ends the wait, and leaves NaN in the
// output: also on the peers, to which an aborted kernel on hardware goes on sending whatever it has.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "device.h"

using Bytes = std::string;
using std::to_string;

// Never freed, since queued collectives refer to it after an abort.
struct ncclComm {
  std::string id;
  int rank = 0, size = 0;
  bool blocking = true;
  std::atomic<ncclResult_t> state = ncclSuccess;
  std::atomic<bool> aborted = false;
  // The host numbers the operations in the order of the calls: collectives, and transfers to and from each peer.
  long collectives = 0;
  std::map<int, long> sends, receives;
};

namespace {

// --- Messages between ranks ---

// A message is a description of the operation, a newline, and the data. An aborted rank sends this one.
const Bytes kGarbage = "garbage\n";

std::filesystem::path mailbox(ncclComm* comm, const std::string& topic, int from, int to) {
  auto name = comm->id + "-" + topic + "-" + to_string(from) + "-" + to_string(to);
  return std::filesystem::path(getenv("SIMULATED_GPU_MAIL")) / name;
}

void post(ncclComm* comm, const std::string& topic, int to, const Bytes& message) {
  auto path = mailbox(comm, topic, comm->rank, to), draft = path;
  std::ofstream(draft += ".draft", std::ios::binary) << (comm->aborted ? kGarbage : message);
  std::error_code folder_is_gone;
  std::filesystem::rename(draft, path, folder_is_gone);
}

// Whether `condition` came true before an abort.
template <class Condition>
bool poll(ncclComm* comm, Condition condition) {
  for (int pause = 50; !comm->aborted && !simulated::has_failed(); pause = std::min(pause + pause / 8, 4000)) {
    if (condition()) return true;
    usleep(pause);
  }
  return false;
}

// The data, or nothing after an abort on either side.
std::optional<Bytes> collect(ncclComm* comm, const std::string& topic, int from, const std::string& description) {
  auto path = mailbox(comm, topic, from, comm->rank);
  if (!poll(comm, [&] { return access(path.c_str(), F_OK) == 0; })) return {};
  Bytes message(std::filesystem::file_size(path), 0);
  std::ifstream(path, std::ios::binary).read(message.data(), message.size());
  unlink(path.c_str());
  if (message.starts_with(description + "\n")) return message.substr(description.size() + 1);
  if (message != kGarbage) poll(comm, [] { return false; });
  return {};
}

std::optional<std::vector<Bytes>> all_gather(ncclComm* comm, long number, const std::string& description,
                                             const Bytes& own) {
  std::vector<Bytes> all;
  for (int peer = 0; peer < comm->size; peer++) post(comm, to_string(number), peer, description + "\n" + own);
  for (int peer = 0; peer < comm->size; peer++) {
    auto theirs = collect(comm, to_string(number), peer, description);
    if (!theirs) return {};
    all.push_back(std::move(*theirs));
  }
  return all;
}

// --- Arithmetic ---

struct BFloat16 {
  uint16_t bits;
  BFloat16(double value) : bits((std::bit_cast<uint32_t>(float(value)) + (value == value ? 0x8000 : 0)) >> 16) {}
  operator double() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

size_t width(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16: case ncclBfloat16: return 2;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    default: return 1;
  }
}

template <class Stored, class Wide>
Bytes reduce_as(const std::vector<Bytes>& all, ncclRedOp_t op) {
  Bytes result = all[0];
  auto* out = reinterpret_cast<Stored*>(result.data());
  for (size_t at = 0; at < result.size() / sizeof(Stored); at++) {
    Wide total = out[at];
    for (size_t rank = 1; rank < all.size(); rank++) {
      Wide next = reinterpret_cast<const Stored*>(all[rank].data())[at];
      total = op == ncclMax    ? std::max(total, next)
              : op == ncclMin  ? std::min(total, next)
              : op == ncclProd ? total * next
                               : total + next;
    }
    out[at] = Stored(op == ncclAvg ? total / Wide(all.size()) : total);
  }
  return result;
}

Bytes reduce(const std::vector<Bytes>& all, ncclDataType_t type, ncclRedOp_t op) {
  switch (type) {
    case ncclFloat16: return reduce_as<_Float16, double>(all, op);
    case ncclBfloat16: return reduce_as<BFloat16, double>(all, op);
    case ncclFloat32: return reduce_as<float, float>(all, op);
    case ncclFloat64: return reduce_as<double, double>(all, op);
    case ncclInt32: case ncclUint32: return reduce_as<int32_t, int64_t>(all, op);
    case ncclInt64: case ncclUint64: return reduce_as<int64_t, int64_t>(all, op);
    case ncclInt8: return reduce_as<int8_t, int64_t>(all, op);
    default: return reduce_as<uint8_t, int64_t>(all, op);
  }
}

// --- Operations ---

std::string describe(const char* name, size_t count, ncclDataType_t type) {
  return name + (" " + to_string(count)) + " of " + to_string(type);
}

Bytes read(const void* from, size_t size) { return Bytes(static_cast<const char*>(from), size); }

void write(void* to, size_t size, const std::optional<Bytes>& result) {
  if (result) {
    memcpy(to, result->data(), size);
  } else {
    // All bits set is NaN in every floating-point type.
    memset(to, 0xFF, size);
    simulated::counters.cut_collectives++;
  }
}

// Some consumer cards claim peer-to-peer access and never deliver.
bool is_link_broken() { return getenv("SIMULATED_GPU_BROKEN_P2P") && !getenv("NCCL_P2P_DISABLE"); }

// `combine` makes this rank's output from all ranks' inputs.
template <class Combine>
ncclResult_t collective(ncclComm* comm, cudaStream_t stream, std::string description, const void* in, size_t in_size,
                        void* out, size_t out_size, Combine combine) {
  if (simulated::has_failed()) return ncclUnhandledCudaError;
  simulated::enqueue(stream, [=, number = comm->collectives++] {
    if (is_link_broken() && comm->size > 1) poll(comm, [] { return false; });
    auto all = all_gather(comm, number, description, read(in, in_size));
    write(out, out_size, all ? std::optional(combine(*all)) : std::nullopt);
  });
  return ncclSuccess;
}

// A send or a receive. Those between ncclGroupStart and ncclGroupEnd make progress together.
struct Transfer {
  ncclComm* comm;
  cudaStream_t stream;
  bool is_send;
  void* buffer;
  size_t size;
  int peer;
  long number;

  // The sender posts its data and the receiver an empty message, so that neither ends before the other has begun.
  void begin() const { post(comm, topic(is_send), peer, to_string(size) + "\n" + read(buffer, is_send ? size : 0)); }
  void end() const { write(buffer, is_send ? 0 : size, collect(comm, topic(!is_send), peer, to_string(size))); }
  std::string topic(bool of_sender) const { return (of_sender ? "data" : "ready") + to_string(number); }
};

thread_local int group_depth;
thread_local std::vector<Transfer> grouped;

ncclResult_t transfer(Transfer one) {
  ncclGroupStart();
  grouped.push_back(one);
  return ncclGroupEnd();
}

// Forming a communicator needs all ranks. A blocking one keeps the caller meanwhile, beyond the reach of an abort.
ncclResult_t connect(ncclComm* comm, std::function<bool()> meet) {
  comm->state = ncclInProgress;
  std::thread thread([=] { comm->state = meet() ? ncclSuccess : ncclRemoteError; });
  comm->blocking ? thread.join() : thread.detach();
  return comm->state;
}

ncclComm* new_communicator(const ncclConfig_t* config) {
  auto* comm = new ncclComm;
  comm->blocking = !config || config->blocking != 0;
  simulated::counters.blocking_communicators += comm->blocking;
  return comm;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "error in the simulated NCCL"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

// --- Communicators ---

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  (to_string(getpid()) + "." + to_string(std::random_device()())).copy(id->internal, sizeof id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  auto* comm = *made = new_communicator(config);
  comm->id = id.internal, comm->rank = rank, comm->size = size;
  return connect(comm, [=, number = comm->collectives++] { return all_gather(comm, number, "init", "").has_value(); });
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t* config) {
  auto* comm = *made = color == NCCL_SPLIT_NOCOLOR ? nullptr : new_communicator(config);
  return connect(parent, [=, number = parent->collectives++] {
    int own[] = {color, key};
    auto all = all_gather(parent, number, "split", read(own, sizeof own));
    if (!all || !comm) return all.has_value();
    comm->id = parent->id + "." + to_string(number) + "." + to_string(color);
    for (int rank = 0; rank < parent->size; rank++) {
      auto* theirs = reinterpret_cast<const int*>((*all)[rank].data());
      comm->size += theirs[0] == color;
      comm->rank += theirs[0] == color && std::pair(theirs[1], rank) < std::pair(key, parent->rank);
    }
    return true;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (!comm) return ncclInvalidArgument;
  return *state = comm->state, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm && !comm->aborted.exchange(true)) simulated::counters.aborts++;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }

// --- Collectives ---

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * width(type);
  return collective(comm, stream, describe("all_reduce", count, type), in, size, out, size,
                    [=](auto& all) { return reduce(all, type, op); });
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * width(type);
  return collective(comm, stream, describe("reduce", count, type), in, size, out, comm->rank == root ? size : 0,
                    [=](auto& all) { return reduce(all, type, op); });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * width(type);
  return collective(comm, stream, describe("reduce_scatter", count, type), in, size * comm->size, out, size,
                    [=](auto& all) { return reduce(all, type, op).substr(size * comm->rank, size); });
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t size = count * width(type);
  return collective(comm, stream, describe("all_gather", count, type), in, size, out, size * comm->size, [](auto& all) {
    Bytes joined;
    for (auto& part : all) joined += part;
    return joined;
  });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t size = count * width(type);
  return collective(comm, stream, describe("broadcast", count, type), in, comm->rank == root ? size : 0, out, size,
                    [=](auto& all) { return all[root]; });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t size = count * width(type), whole = size * comm->size;
  return collective(comm, stream, describe("all_to_all", count, type), in, whole, out, whole, [=](auto& all) {
    Bytes joined;
    for (auto& part : all) joined += part.substr(size * comm->rank, size);
    return joined;
  });
}

// --- Sends and receives ---

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return transfer({comm, stream, true, const_cast<void*>(in), count * width(type), peer, comm->sends[peer]++});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return transfer({comm, stream, false, out, count * width(type), peer, comm->receives[peer]++});
}

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--group_depth || grouped.empty()) return ncclSuccess;
  auto transfers = std::exchange(grouped, {});
  simulated::enqueue(transfers[0].stream, [transfers] {
    for (auto& each : transfers) each.begin();
    for (auto& each : transfers) each.end();
  });
  return ncclSuccess;
}

}  // extern "C"
