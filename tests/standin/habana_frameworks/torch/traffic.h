// How many bytes an op moves, as if no compiler fused it with its neighbours.
#pragma once
#include <ATen/ATen.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <unordered_set>

namespace standin {

// A broadcast axis is read once. Tensors inside lists are not counted.
inline int64_t distinct_bytes(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return 0;
  const auto& tensor = value.toTensor();
  int64_t elements = 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    if (tensor.stride(axis) != 0) elements *= tensor.size(axis);
  return elements * tensor.element_size();
}

// Heavy bytes are those that no compiler fuses away: of products, attention, gathers and sorts.
struct Traffic {
  using Names = std::unordered_set<std::string>;
  const Names gathers{"aten::embedding", "aten::gather", "aten::index", "aten::index_select"};
  const Names stores{"aten::_index_put_impl_", "aten::index_copy", "aten::index_copy_", "aten::index_put_"};
  const Names unfused{"aten::addmm", "aten::baddbmm", "aten::bmm",            "aten::mm",
                      "aten::sort",  "aten::topk",    "hpu::sdpa_recomp_fwd", "hpu::standin_sdpa",
                      "hpu::fp8_gemm_v2"};
  std::atomic<int64_t> bytes{0};
  std::atomic<int64_t> heavy_bytes{0};

  // A gather touches only the rows that it returns. A store that has the buffer among its arguments, as index_copy_
  // does once torch has made it index_copy.out, is charged for all of it.
  void count(const std::string& op, int64_t argument_bytes, int64_t result_bytes) {
    if (gathers.count(op)) {
      bytes += 2 * result_bytes;
      heavy_bytes += 2 * result_bytes;
    } else if (stores.count(op)) {
      bytes += 2 * std::min(argument_bytes, result_bytes);
    } else {
      bytes += argument_bytes + result_bytes;
      if (unfused.count(op)) heavy_bytes += argument_bytes + result_bytes;
    }
  }
};

inline Traffic traffic;

}  // namespace standin
