// What the stand-in keeps track of: memory, work, and copies that have not landed yet.
#pragma once
#include <ATen/ATen.h>

#include <atomic>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string>
#include <unordered_set>

namespace standin {

inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// The bridge has three texts for a full card. STANDIN_OUT_OF_MEMORY picks one.
inline std::string out_of_memory_text(int64_t bytes) {
  const auto kind = variable("STANDIN_OUT_OF_MEMORY");
  if (kind == "workspace")
    return c10::str("FATAL ERROR :: MODULE:PT_SYNHELPER workspace Allocation of size ::", bytes, " failed!");
  if (kind == "allocator") return c10::str("allocate failed to allocate ", bytes, " bytes");
  return c10::str("[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::", bytes);
}

struct Memory {
  std::atomic<int64_t> used{0}, peak{0}, limit{INT64_MAX};

  void take(int64_t bytes) {
    TORCH_CHECK(used + bytes <= limit, out_of_memory_text(bytes));
    const int64_t now = used += bytes;
    if (now > peak) peak = now;
  }
};

// The record has a letter per event: G graph launch, E eager op, U upload, H hidden upload, D start of a download,
// w a wait while later work is queued, and S a stall: a wait for everything launched, which leaves the device idle.
// A compiled graph's own letters all come at its start.
struct Ledger {
  std::mutex lock;
  std::atomic<int64_t> launches{0}, eager_ops{0}, uploads{0}, downloads{0}, stalls{0}, flops{0};
  std::unordered_set<size_t> eager_shapes;
  bool recording = false;
  std::string record;
  struct Copy { int64_t ticket; at::Tensor from, to; };
  std::deque<Copy> in_flight;
  std::deque<int64_t> unawaited_steps;  // for each, how many launches came before it
  std::atomic<int64_t> steps_run_ahead{0};  // that began while two others had not been waited for

  void begin_step() {
    std::lock_guard<std::mutex> hold(lock);
    if (!unawaited_steps.empty() && unawaited_steps.back() == launches) return;  // the last one launched nothing
    if (unawaited_steps.size() >= 2) ++steps_run_ahead;
    unawaited_steps.push_back(launches);
  }

  void forget_steps() {
    std::lock_guard<std::mutex> hold(lock);
    unawaited_steps.clear();
  }

  void note(char event) {
    if (event == 'G' || event == 'E') ++launches;
    if (event == 'E') ++eager_ops;
    if (event == 'U') ++uploads;
    if (event == 'S') ++stalls;
    std::lock_guard<std::mutex> hold(lock);
    if (recording) record += event;
  }

  void start_download(const at::Tensor& from, const at::Tensor& to) {
    note('D');
    std::lock_guard<std::mutex> hold(lock);
    in_flight.push_back({++downloads, from, to});
  }

  // Waits for the point at which the given numbers of launches and downloads had been made.
  void wait(int64_t launched, int64_t ticket) {
    note(launched < launches ? 'w' : 'S');
    c10::InferenceMode may_write_inference_tensors;
    std::lock_guard<std::mutex> hold(lock);
    while (!unawaited_steps.empty() && unawaited_steps.front() < launched) unawaited_steps.pop_front();
    for (; !in_flight.empty() && in_flight.front().ticket <= ticket; in_flight.pop_front())
      in_flight.front().to.copy_(in_flight.front().from);
  }

  void blocking_read() { wait(launches, ++downloads); }
};

inline Memory memory;
inline Ledger ledger;
inline thread_local bool in_graph = false;
inline thread_local int64_t graph_ops = 0;

// Outside a graph a card launches each op by itself, and compiles it once for each set of input shapes.
inline void count_eager(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  if (in_graph) {
    ++graph_ops;
    return;
  }
  ledger.note('E');
  size_t key = std::hash<std::string>()(name);
  for (const auto& value : arguments)
    if (value.isTensor() && value.toTensor().defined())
      key = c10::get_hash(key, value.toTensor().sizes(), int(value.toTensor().scalar_type()));
  std::lock_guard<std::mutex> hold(ledger.lock);
  ledger.eager_shapes.insert(key);
}

}  // namespace standin
