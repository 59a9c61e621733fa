// Which ops have run outside graphs, and on which dtypes. _findings.py holds them against the bridge's tables.
#pragma once
#include <ATen/ATen.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

namespace standin {

inline at::ScalarType first_dtype(c10::ArrayRef<c10::IValue> values) {
  for (const auto& value : values)
    if (value.isTensor() && value.toTensor().defined()) return value.toTensor().scalar_type();
  return at::ScalarType::Undefined;
}

inline std::string dtype_name(at::ScalarType dtype) {
  return dtype == at::ScalarType::Undefined ? "" : std::string(c10::getDtypeNames(dtype).first);
}

// The innermost Python line outside torch and the stand-in.
inline std::string calling_line() {
  for (const auto& frame : torch::jit::tracer::pythonCallstack()) {
    const auto& source = frame.range.source();
    const std::string file = source->filename().value_or("");
    if (file.find("/torch/") == std::string::npos) return file + ":" + std::to_string(source->starting_line_no());
  }
  return "";
}

struct Census {
  struct Entry {
    int64_t calls = 0;
    std::string first_line;
  };
  std::mutex lock;
  std::map<std::tuple<std::string, at::ScalarType, at::ScalarType>, Entry> entries;

  void count(const std::string& op, at::ScalarType argument, at::ScalarType result) {
    std::unique_lock<std::mutex> hold(lock);
    auto& entry = entries[{op, argument, result}];
    if (entry.calls++) return;
    hold.unlock();  // reading Python's stack takes the GIL
    const auto line = calling_line();
    hold.lock();
    entry.first_line = line;
  }

  // Fields are separated by tabs: op, dtype of the first argument, dtype of the first result, calls, line.
  std::vector<std::string> rows() {
    std::lock_guard<std::mutex> hold(lock);
    std::vector<std::string> rows;
    for (const auto& [key, entry] : entries) {
      const auto& [op, argument, result] = key;
      rows.push_back(
          c10::str(op, "\t", dtype_name(argument), "\t", dtype_name(result), "\t", entry.calls, "\t", entry.first_line));
    }
    return rows;
  }
};

inline Census census;

}  // namespace standin
