// A torch "hpu" device on host memory: every op runs its CPU kernel on an alias of the same bytes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/HPUHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>

#include "census.h"
#include "ledger.h"
#include "traffic.h"

namespace standin {
namespace {
const c10::Device kHpu(c10::DeviceType::HPU, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::HPU);
constexpr int64_t kLargestAngle = 196608;
constexpr int64_t kLargestGather = int64_t(1) << 29;  // bytes

// Keeps another storage alive, and gives back the device memory that was charged for it.
struct Loan {
  c10::Storage storage;
  int64_t charged;
  static void end(void* self) {
    memory.used -= static_cast<Loan*>(self)->charged;
    delete static_cast<Loan*>(self);
  }
};

c10::DataPtr lend(const c10::Storage& storage, c10::Device device) {
  const bool fresh = device.is_hpu() && storage.data_ptr().get_deleter() != &Loan::end;
  const int64_t charged = fresh ? storage.nbytes() : 0;
  memory.take(charged);
  return {storage.mutable_data(), new Loan{storage, charged}, &Loan::end, device};
}

// All bits set is NaN in every float type and -1 in every integer type, so reading unset memory shows.
at::Tensor poisoned(const at::Tensor& tensor) {
  if (tensor.storage().nbytes()) std::memset(tensor.storage().mutable_data(), 0xFF, tensor.storage().nbytes());
  return tensor;
}

struct Allocator final : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::GetAllocator(c10::kCPU));
    auto pointer = lend(storage, kHpu);
    if (bytes) std::memset(pointer.get(), 0xFF, bytes);
    return pointer;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(c10::DeviceType::HPU, &allocator)

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::DeviceType::HPU; }
  c10::Device exchangeDevice(c10::Device) const override { return kHpu; }
  c10::Device getDevice() const override { return kHpu; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, kHpu); }
  c10::Stream getNewStream(c10::Device, int) const override { return getStream(kHpu); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(HPU, Guard);

at::Tensor alias_on(const at::Tensor& tensor, c10::Device device) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), lend(tensor.storage(), device),
                       device.is_cpu() ? c10::GetAllocator(c10::kCPU) : &allocator, true);
  const auto keys = device.is_cpu() ? c10::DispatchKeySet(c10::DispatchKey::CPU) : kKeys;
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}
at::Tensor host(const at::Tensor& t) { return t.defined() && t.is_hpu() ? alias_on(t, c10::kCPU) : t; }

at::ScalarType real(at::ScalarType dtype) {
  TORCH_CHECK(!c10::isComplexType(dtype), "Complex datatype is not supported on HPU device.");
  return dtype;
}

at::Tensor card(const at::Tensor& t) {
  if (!t.defined()) return t;
  real(t.scalar_type());
  return alias_on(t, kHpu);
}

// A kernel has resized the alias of `tensor`.
void follow(const at::Tensor& tensor, const at::Tensor& alias) {
  if (tensor.sizes() == alias.sizes() && tensor.data_ptr() == alias.data_ptr()) return;
  const auto moved = card(alias);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(moved.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(moved.sizes(), moved.strides(), moved.storage_offset());
}

at::Tensor checked(const at::Tensor& t, const std::string& op) {
  if (!t.defined()) return t;
  TORCH_CHECK(t.is_hpu() || t.dim() == 0, "Expected all tensors on hpu, found one on ", t.device(), " in ", op);
  TORCH_CHECK(!t.is_hpu() || t.scalar_type() != at::kDouble, "A card holds float64 as float32, in ", op);
  return host(t);
}

c10::IValue to_host(const c10::IValue& value, const std::string& op) {
  if (value.isTensor()) return checked(value.toTensor(), op);
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) {
    const bool is_index = op == "aten::index" && item.isTensor() && item.toTensor().defined();
    if (is_index && item.toTensor().is_cpu()) {  // the bridge takes it, and torch has counted its upload
      list.push_back(item);
      continue;
    }
    if (is_index && item.toTensor().scalar_type() == at::kBool) ledger.blocking_read();
    list.push_back(to_host(item, op));
  }
  return list;
}

// The host alias keeps this out of every count.
void overwrite_scratch(const at::Tensor& tensor) {
  c10::InferenceMode may_write_inference_tensors;
  host(tensor).unsqueeze(-1).view(at::kByte).fill_(0xFF);
}

// With STANDIN_BREAK=log1p: what a kernel would give that loses small arguments.
std::optional<at::Tensor> inexact_log1p(const std::string& op, const c10::IValue& argument) {
  if (op != "aten::log1p" && op != "aten::log1p_") return std::nullopt;
  if (variable("STANDIN_BREAK").find("log1p") == std::string::npos) return std::nullopt;
  return argument.toTensor().to(at::kFloat).add(1).log();
}

// A card's sine and cosine fail for large angles. These are the entries that it gets wrong.
std::optional<at::Tensor> lost_angles(const std::string& op, const c10::IValue& argument) {
  if (op != "aten::sin" && op != "aten::sin_" && op != "aten::cos" && op != "aten::cos_") return std::nullopt;
  return argument.toTensor().abs() > kLargestAngle;
}

bool is_fp8(const at::Tensor& tensor) { return tensor.defined() && tensor.scalar_type() == at::kFloat8_e4m3fn; }

// Gaudi 2 reads the top exponent of e4m3 as inf or NaN. _quantized.py does the same for the fused kernels.
at::Tensor within_fp8_range(const at::Tensor& tensor) {
  if (variable("STANDIN_GENERATION") != "GAUDI2") return tensor;
  const auto wide = tensor.to(at::kFloat);
  return wide.masked_fill(wide.abs() > 240, NAN);
}

// The largest that is known to work. A larger one has hung cards.
void refuse_large_gather(c10::ArrayRef<c10::IValue> arguments) {
  const auto& table = arguments[0].toTensor();
  if (!table.dim() || !table.numel()) return;
  const int64_t bytes = table.nbytes() / table.size(arguments[1].toInt()) * arguments[2].toTensor().numel();
  TORCH_CHECK(bytes <= kLargestGather, "A gather of ", bytes, " bytes may hang a card");
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const size_t count = schema.arguments().size(), base = stack->size() - count;
  count_eager(name, torch::jit::last(*stack, count));
  if (name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::masked_select")
    ledger.blocking_read();

  const auto argument_dtype = first_dtype(torch::jit::last(*stack, count));
  const auto first = count ? (*stack)[base] : c10::IValue();
  int64_t argument_bytes = 0;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (size_t i = 0; i < count; ++i) {
    auto& value = (*stack)[base + i];
    // An in-place op names its tensor twice. With two aliases, its kernel would first copy the tensor onto itself.
    const bool repeats_first = i > 0 && value.isTensor() && value.is(first);
    auto alias = repeats_first ? (*stack)[base] : to_host(value, name);
    if (name == "aten::index_copy" && alias.isTensor() && is_fp8(alias.toTensor()))  // which the CPU lacks for FP8
      alias = alias.toTensor().view(at::kByte);
    const auto* info = schema.arguments()[i].alias_info();
    if (value.isTensor() && info && info->isWrite()) written.emplace_back(value.toTensor(), alias.toTensor());
    else argument_bytes += distinct_bytes(value);
    value = alias;
  }
  const auto inexact = count ? inexact_log1p(name, (*stack)[base]) : std::nullopt;
  const auto lost = count ? lost_angles(name, (*stack)[base]) : std::nullopt;
  if (name == "aten::index_select" && count >= 3) refuse_large_gather(torch::jit::last(*stack, count));

  // A card sums products in float32. So do we, which is also much faster on processors without bfloat16.
  const bool biased = name == "aten::addmm" || name == "aten::baddbmm";
  std::optional<at::ScalarType> narrow;
  if (biased || name == "aten::mm" || name == "aten::bmm") {
    const auto left = (*stack)[base + biased].toTensor(), right = (*stack)[base + biased + 1].toTensor();
    TORCH_CHECK(left.scalar_type() == right.scalar_type(), "Expected one dtype in ", name);
    ledger.flops += 2 * left.numel() * right.size(-1);
    if (written.empty() && left.scalar_type() != at::kFloat && left.is_floating_point()) {
      narrow = left.scalar_type();
      for (size_t i = 0; i < 2u + biased; ++i) (*stack)[base + i] = (*stack)[base + i].toTensor().to(at::kFloat);
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (narrow) stack->back() = stack->back().toTensor().to(*narrow);
  if (inexact) stack->back().toTensor().copy_(*inexact);
  if (lost) stack->back().toTensor().masked_fill_(*lost, 0);

  const auto results = torch::jit::last(*stack, schema.returns().size());
  int64_t result_bytes = 0;
  for (const auto& result : results) result_bytes += distinct_bytes(result);
  traffic.count(name, argument_bytes, result_bytes);
  if (!in_graph) census.count(name, argument_dtype, first_dtype(results));

  for (const auto& [tensor, alias] : written) follow(tensor, alias);
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    if (value.isTensor()) {
      const auto result = value.toTensor();
      const auto same = std::find_if(written.begin(), written.end(), [&](auto& w) { return w.second.is_same(result); });
      value = same == written.end() ? card(result) : same->first;
    } else if (value.isTensorList()) {
      c10::List<at::Tensor> list;
      for (at::Tensor tensor : value.toTensorList()) list.push_back(card(tensor));
      value = list;
    }
  }
}

using Dtype = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Where = std::optional<at::Device>;
using Format = std::optional<at::MemoryFormat>;

at::Tensor empty(at::IntArrayRef size, Dtype dtype, Layout, Where, std::optional<bool>, Format format) {
  return at::detail::empty_generic(size, &allocator, kKeys, real(c10::dtype_or_default(dtype)), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Dtype dtype, Layout, Where, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, real(c10::dtype_or_default(dtype)));
}

// The device knows a step by its one upload, which fills the top of a table of records.
bool begins_step(const at::Tensor& from, const at::Tensor& to) {
  return from.is_cpu() && to.dim() == 2 && to.scalar_type() == at::kInt && to.nbytes() < to.storage().nbytes();
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
  if (begins_step(from, to)) ledger.begin_step();
  if (from.is_cpu()) ledger.note('U');
  else if (to.is_cpu()) ledger.blocking_read();
  else count_eager("copy", {from, to});
  const bool converts_fp8 = from.is_hpu() && to.is_hpu() && is_fp8(from) != is_fp8(to);
  host(to).copy_(converts_fp8 ? within_fp8_range(host(from)) : host(from));
  return to;
}

// A non-blocking download holds garbage until the host has waited for it.
at::Tensor to_copy(const at::Tensor& t, Dtype dtype, Layout layout, Where where, std::optional<bool>, bool non_blocking,
                   Format format) {
  if (!(non_blocking && t.is_hpu() && where && where->is_cpu()))
    return at::native::_to_copy(t, dtype, layout, where, false, false, format);
  const auto snapshot = host(t).clone();
  const auto target = poisoned(at::empty(t.sizes(), snapshot.options().dtype(dtype.value_or(t.scalar_type()))));
  ledger.start_download(snapshot, target);
  return target;
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef size, Format format) {
  follow(tensor, host(tensor).resize_(size, format));
  return tensor;
}
}  // namespace
}  // namespace standin

namespace at {
struct HPUHooks : HPUHooksInterface {
  HPUHooks(HPUHooksArgs) {}
  void init() const override {}
  bool hasHPU() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
  Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};
REGISTER_HPU_HOOKS(HPUHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, HPU, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&standin::fallback>()); }

TORCH_LIBRARY_IMPL(aten, HPU, m) {
  m.impl("empty.memory_format", standin::empty);
  m.impl("empty_strided", standin::empty_strided);
  m.impl("_copy_from", standin::copy_from);
  m.impl("_to_copy", standin::to_copy);
  m.impl("resize_", standin::resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&standin::fallback>());
}

TORCH_LIBRARY(standin, m) {
  using namespace standin;
  using Numbers = std::vector<int64_t>;
  m.def("counters", []() -> Numbers {
    return {ledger.eager_ops, int64_t(ledger.eager_shapes.size()), ledger.uploads, ledger.downloads, ledger.stalls,
            ledger.flops, traffic.bytes, traffic.heavy_bytes, ledger.steps_run_ahead};
  });
  m.def("census", []() { return census.rows(); });
  m.def("set_in_graph", [](bool inside) { return std::exchange(in_graph, inside); });
  m.def("swap_graph_ops", [](int64_t ops) { return std::exchange(graph_ops, ops); });
  m.def("note", [](std::string events) {
    for (const char event : events) ledger.note(event);
  });
  m.def("overwrite_scratch", overwrite_scratch);
  m.def("mark", []() -> Numbers { return {ledger.launches, ledger.downloads}; });
  m.def("wait", [](int64_t launched, int64_t ticket) { ledger.wait(launched, ticket); });
  m.def("swap_record", [](bool recording) {
    ledger.recording = recording;
    return std::exchange(ledger.record, "");
  });
  m.def("memory", []() -> Numbers { return {memory.used, memory.peak}; });
  m.def("hold_workspace", [](int64_t bytes) {
    memory.take(bytes);
    memory.used -= bytes;
  });
  m.def("forget_steps", []() { ledger.forget_steps(); });
  m.def("is_in_graph", []() { return in_graph; });
  m.def("reset_peak", []() { memory.peak = memory.used.load(); });
  m.def("set_memory_limit", [](int64_t bytes) { memory.limit = bytes; });
}
