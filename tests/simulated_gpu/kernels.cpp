// aten's CUDA kernels: each is replaced by the CPU's, which runs on the same memory, in its stream's order.
//
// A launch on a busy stream must return its outputs before they are computed. So the operator first runs on zeros,
// which gives their shapes. That also tells the two kinds of error apart: one that zeros cause too is the host's to
// raise, and one that depends on the data is a device-side assert.
//
// No Python runs here. Whatever holds the GIL while it waits for a GPU therefore holds it here too.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "device.h"

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using c10::Stack;

namespace {

// These launch no kernel, so torch's own versions stay. So do those of views.
const std::set<std::string> kHostOnly = {
    "aten::empty",     "aten::empty_strided", "aten::resize_",       "aten::set_",
    "aten::is_set_to", "aten::record_stream", "aten::_local_scalar_dense", "aten::_fused_sdp_choice",
    "aten::_efficientzerotensor"};

// `value` with `change` applied to each tensor in it.
template <class Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); at++) list.set(at, map_tensors(list.get(at), change));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (auto& value : values) map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// Calls reach the CPU's kernels directly, whatever autograd and autocast are doing in this thread.
struct OnHost : c10::impl::ForceDispatchKeyGuard {
  OnHost()
      : ForceDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                              c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

// Like a kernel's pointer, the result does not keep the memory from being freed and used again.
Tensor host_view(const Tensor& tensor) {
  auto view = at::empty({0}, tensor.options().device(at::kCPU));
  if (!tensor.numel()) return view.resize_(tensor.sizes());
  at::DataPtr memory(const_cast<void*>(tensor.storage().data()), at::kCPU);
  view.set_(at::Storage({}, tensor.storage().nbytes(), std::move(memory)), tensor.storage_offset(), tensor.sizes(),
            tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// A launch takes the values of CPU tensors with it.
Tensor host_argument(const Tensor& tensor) {
  return tensor.is_cuda() ? host_view(tensor) : tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
}

Tensor zeros_in_place_of(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto zeros = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  if (zeros.numel()) memset(zeros.data_ptr(), 0, zeros.storage().nbytes());
  return zeros;
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// The one device of the arguments. As on hardware, only single numbers and indices may be on the CPU.
c10::Device device_of(const OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> found;
  for (size_t at = 0; at < arguments.size(); at++) {
    auto& declared = op.schema().arguments()[at];
    if (arguments[at].isDevice() && arguments[at].toDevice().has_index()) found = arguments[at].toDevice();
    for (auto& tensor : tensors_in(arguments[at])) {
      bool is_list_for_host = arguments[at].isList() && declared.name() == "indices" || declared.name() == "scalars";
      if (tensor.is_cpu() && !is_written(declared) && (tensor.dim() == 0 || is_list_for_host)) continue;
      if (!found) found = tensor.device();
      TORCH_CHECK(*found == tensor.device() || op.schema().name() == "aten::copy_",
                  "Expected all tensors to be on the same device, but found at least two devices, ", *found, " and ",
                  tensor.device(), "!");
    }
  }
  return found && found->is_cuda() ? *found : c10::Device(at::kCUDA, c10::cuda::current_device());
}

// Whether the host needs the data in order to go on, as it does for the shape of `nonzero`.
bool must_wait(const OperatorHandle& op, const Stack& arguments) {
  if (op.schema().name() == "aten::index") {
    auto indices = tensors_in(arguments[1]);
    return std::ranges::any_of(indices, [](auto& each) { return each.is_cuda() && each.itemsize() == 1; });
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// Random numbers come from the device's generator, which moves on at the launch, and leave the CPU's alone.
uint64_t draw_seed(const IValue& given, c10::Device device) {
  at::Generator generator = given.isGenerator() ? given.toGenerator() : at::globalContext().defaultGenerator(device);
  generator.set_offset(generator.get_offset() + 4);
  return generator.current_seed() * 1'000'003 + generator.get_offset();
}

template <class Change>
Stack host_arguments(const OperatorHandle& op, const Stack& arguments, uint64_t seed, const Change& change) {
  OnHost guard;
  Stack result;
  for (size_t at = 0; at < arguments.size(); at++) {
    if (op.schema().arguments()[at].name() == "generator") result.emplace_back(at::detail::createCPUGenerator(seed));
    else if (arguments[at].isDevice()) result.emplace_back(c10::Device(at::kCPU));
    else result.push_back(map_tensors(arguments[at], change));
  }
  return result;
}

Stack run(const OperatorHandle& op, Stack stack) {
  OnHost guard;
  op.callBoxed(stack);
  return stack;
}

std::optional<Stack> try_to_run(const OperatorHandle& op, const Stack& stack) try {
  return run(op, stack);
} catch (const std::exception&) {
  return {};
}

// What the operator returns on the device: the argument that it wrote to, or a new tensor laid out like `model`.
IValue output_for(const OperatorHandle& op, size_t index, const IValue& model, const Stack& arguments,
                  c10::Device device) {
  auto* alias = op.schema().returns()[index].alias_info();
  for (size_t at = 0; alias && at < arguments.size(); at++) {
    auto* other = op.schema().arguments()[at].alias_info();
    if (!other || *other != *alias) continue;
    auto &written = arguments[at].toTensor(), &expected = model.toTensor();
    return written.sizes() == expected.sizes() ? written : written.resize_(expected.sizes());
  }
  return map_tensors(model, [&](const Tensor& each) {
    bool is_dense = each.is_non_overlapping_and_dense();
    auto options = each.options().device(device);
    return is_dense ? at::empty_strided(each.sizes(), each.strides(), options) : at::empty(each.sizes(), options);
  });
}

void store(const Stack& results, const std::vector<Tensor>& targets) {
  OnHost guard;
  auto target = targets.begin();
  for (auto& result : tensors_in(results)) {
    if (result.data_ptr() != target->data_ptr()) target->copy_(result);
    target++;
  }
}

void launch(const OperatorHandle& op, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::Device device = device_of(op, arguments);
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::CUDAGuard guard(device);
  auto stream = c10::cuda::getCurrentCUDAStream();
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  if (must_wait(op, arguments)) stream.synchronize();

  auto generator = op.schema().argumentIndexWithName("generator");
  uint64_t seed = generator ? draw_seed(arguments[*generator], device) : 0;
  Stack inputs = host_arguments(op, arguments, seed, host_argument);
  // On an idle stream the kernel runs at once, as if the device were infinitely fast.
  bool is_idle = simulated::is_idle(stream);
  auto results = is_idle ? try_to_run(op, inputs) : std::nullopt;
  auto shapes = results ? results : try_to_run(op, host_arguments(op, arguments, seed, zeros_in_place_of));
  if (!shapes) {
    // Either the call is wrong, and this raises, or zeros are no valid input, as for a divisor.
    stream.synchronize();
    shapes = results = run(op, inputs);
  }

  std::vector<Tensor> targets;
  for (size_t index = 0; index < shapes->size(); index++) {
    stack->push_back(output_for(op, index, (*shapes)[index], arguments, device));
    OnHost on_host;
    for (auto& output : tensors_in(stack->back())) targets.push_back(host_view(output));
  }
  if (results) return store(*results, targets);
  simulated::enqueue(stream, [op, inputs, targets] {
    auto results = try_to_run(op, inputs);
    results ? store(*results, targets) : simulated::fail_device();
  });
}

// --- Operators that need more than that ---

// Copies to and from the host are torch's own, with their waits and their use of pinned memory.
void copy(const OperatorHandle& op, Stack* stack) {
  auto arguments = torch::jit::last(*stack, 3);
  Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  if (to.is_cuda() && from.is_cuda()) {
    if (to.device() != from.device()) c10::cuda::getCurrentCUDAStream(from.device().index()).synchronize();
    return launch(op, stack);
  }
  at::native::copy_(to, from, arguments[2].toBool());
  torch::jit::drop(*stack, 2);
}

// The CPU's softmax cannot take half precision in and give single precision out, which autocast asks for.
void softmax(const OperatorHandle& op, Stack* stack) {
  IValue &input = torch::jit::peek(*stack, 0, 3), &half_to_float = stack->back();
  if (half_to_float.toBool()) input = input.toTensor().to(at::kFloat), half_to_float = false;
  launch(op, stack);
}

void softmax_backward(const OperatorHandle& op, Stack* stack) {
  auto input_type = std::exchange(stack->back(), torch::jit::peek(*stack, 0, 4).toTensor().scalar_type());
  launch(op, stack);
  stack->back() = stack->back().toTensor().to(input_type.toScalarType());
}

// The CPU's has no argument for a generator.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double rate, std::optional<bool> train) {
  double kept = train.value_or(true) ? 1 - rate : 1;
  auto mask = at::empty(input.sizes(), input.options().dtype(at::kBool)).bernoulli_(kept);
  return {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
}

bool is_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), [](auto& each) { return each.alias_info() && !is_written(each); });
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void simulated_replace_kernels() {
  IgnoreWarnings about_replacing_kernels;
  c10::WarningUtils::WarningHandlerGuard guard(&about_replacing_kernels);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::CUDA)) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && !kHostOnly.contains(name.name) && !is_view(op->schema()))
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<launch>());
  }
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
  library.impl("native_dropout", dropout);
  for (std::string name : {"_softmax", "_log_softmax"}) {
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<softmax>());
    library.impl((name + "_backward_data").c_str(), torch::CppFunction::makeFromBoxedFunction<softmax_backward>());
  }
  // These have no counterpart on the CPU. Without them torch falls back on plain kernels.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);
  at::globalContext().setSDPUseCuDNN(false);
}
