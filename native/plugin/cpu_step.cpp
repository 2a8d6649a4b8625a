#include "plugin/cpu_step.h"

#include <unordered_map>

namespace qnn_ep {
namespace {

// A decoder's sizes never come again, so the results that are kept need a limit.
constexpr size_t kKeptBytes = 4 << 20, kBookkeepingBytes = 256;

template <class T, class Function, class... Arguments>
Owned<T> created(Function create, void (*release)(T*), Arguments... arguments) {
  T* made = nullptr;
  check(create(arguments..., &made));
  return {made, release};
}

struct Results {
  std::vector<Owned<OrtValue>> values;
  std::vector<View> views;
};

// With the settings of `cpu_session` in qnn_ep/ir/source/cpu.py, so both compute the same.
class CpuSession {
 public:
  CpuSession(std::string_view model, NamedSlots inputs, NamedSlots outputs, int threads)
      : inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        // A process has one environment. This only shares it.
        environment_(created(ort.CreateEnv, ort.ReleaseEnv, ORT_LOGGING_LEVEL_WARNING, "qnn_ep")),
        memory_(created(ort.CreateCpuMemoryInfo, ort.ReleaseMemoryInfo, OrtDeviceAllocator,
                        OrtMemTypeDefault)),
        session_(created(ort.CreateSessionFromArray, ort.ReleaseSession, environment_.get(),
                         model.data(), model.size(), settings(threads).get())) {
    for (const auto& input : inputs_) input_names_.push_back(input.first.c_str());
    for (const auto& output : outputs_) output_names_.push_back(output.first.c_str());
  }

  std::shared_ptr<const Results> run(const Frame& frame) const {
    std::vector<Owned<OrtValue>> wrapped;
    std::vector<const OrtValue*> feed;
    for (const auto& input : inputs_) {
      const View& x = frame.slots[input.second];
      wrapped.push_back(created(ort.CreateTensorWithDataAsOrtValue, ort.ReleaseValue, memory_.get(),
                                const_cast<void*>(x.data), x.bytes(), x.dimensions, x.rank,
                                static_cast<ONNXTensorElementDataType>(x.element_type)));
      feed.push_back(wrapped.back().get());
    }
    auto results = std::make_shared<Results>();
    results->values.reserve(outputs_.size());
    std::vector<OrtValue*> made(outputs_.size());
    check(ort.Run(session_.get(), nullptr, input_names_.data(), feed.data(), feed.size(),
                  output_names_.data(), made.size(), made.data()));
    for (OrtValue* value : made) results->values.emplace_back(value, ort.ReleaseValue);
    for (OrtValue* value : made) results->views.push_back(view_of(value));
    return results;
  }

  void store(std::shared_ptr<const Results> results, Frame& frame) const {
    for (size_t i = 0; i < outputs_.size(); ++i)
      frame.slots[outputs_[i].second] = results->views[i];
    frame.keep(std::move(results));
  }

  const NamedSlots& inputs() const { return inputs_; }

 private:
  static Owned<OrtSessionOptions> settings(int threads) {
    auto options = created(ort.CreateSessionOptions, ort.ReleaseSessionOptions);
    check(ort.SetSessionGraphOptimizationLevel(options.get(), ORT_DISABLE_ALL));
    check(ort.SetIntraOpNumThreads(options.get(), threads));
    check(ort.SetSessionLogSeverityLevel(options.get(), ORT_LOGGING_LEVEL_FATAL));
    check(ort.DisableCpuMemArena(options.get()));
    check(ort.DisableMemPattern(options.get()));  // It would keep a plan for every set of shapes.
    check(ort.AddSessionConfigEntry(options.get(), "session.intra_op.allow_spinning", "0"));
    return options;
  }

  const NamedSlots inputs_, outputs_;
  std::vector<const char*> input_names_, output_names_;
  const Owned<OrtEnv> environment_;
  const Owned<OrtMemoryInfo> memory_;
  const Owned<OrtSession> session_;
};

class CpuStep : public Step {
 public:
  CpuStep(std::string_view model, NamedSlots inputs, NamedSlots outputs, int threads)
      : session_(model, std::move(inputs), std::move(outputs), threads) {}

  bool run(Frame& frame) const override {
    session_.store(session_.run(frame), frame);
    return true;
  }

 private:
  const CpuSession session_;
};

class SizesStep : public Step {
 public:
  SizesStep(std::string_view model, NamedSlots inputs, NamedSlots outputs,
            std::vector<Slot> by_value)
      : session_(model, std::move(inputs), std::move(outputs), 1), by_value_(std::move(by_value)) {}

  bool run(Frame& frame) const override {
    auto results = results_for(frame);
    if (!results) return false;
    session_.store(std::move(results), frame);
    return true;
  }

 private:
  std::string key_of(const Frame& frame) const {
    std::string key;
    const auto append = [&](const void* data, size_t bytes) {
      if (bytes) key.append(static_cast<const char*>(data), bytes);
    };
    // The runner has seen to the ranks.
    for (const auto& input : session_.inputs()) {
      const View& x = frame.slots[input.second];
      append(x.dimensions, x.rank * sizeof *x.dimensions);
    }
    for (const Slot slot : by_value_) append(frame.slots[slot].data, frame.slots[slot].bytes());
    return key;
  }

  // Null if the model fails.
  std::shared_ptr<const Results> results_for(const Frame& frame) const {
    std::string key = key_of(frame);
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = kept_.find(key); found != kept_.end()) return found->second;
    }
    std::shared_ptr<const Results> results;
    size_t bytes = key.size() + kBookkeepingBytes;
    try {
      results = session_.run(frame);
      for (const View& result : results->views) bytes += result.bytes() + kBookkeepingBytes;
    } catch (const std::runtime_error&) {
      // A requirement does not hold, or the sizes are wrong for the model. Python finds out which.
    }
    const std::lock_guard lock(mutex_);
    if (kept_bytes_ + bytes > kKeptBytes) {
      kept_.clear();
      kept_bytes_ = 0;
    }
    kept_bytes_ += bytes;
    kept_.emplace(std::move(key), results);
    return results;
  }

  const CpuSession session_;
  const std::vector<Slot> by_value_;
  mutable std::mutex mutex_;
  mutable std::unordered_map<std::string, std::shared_ptr<const Results>> kept_;
  mutable size_t kept_bytes_ = 0;
};

}  // namespace

View view_of(const OrtValue* value) {
  View view{};
  ONNXTensorElementDataType type{};
  check(ort.GetTensorElementTypeAndShapeDataReference(value, &type, &view.dimensions, &view.rank));
  view.element_type = type;
  view.data = get(ort.GetTensorData, value);
  return view;
}

std::shared_ptr<Step> cpu_step(std::string_view model, NamedSlots inputs, NamedSlots outputs,
                               int threads) {
  return std::make_shared<CpuStep>(model, std::move(inputs), std::move(outputs), threads);
}

std::shared_ptr<Step> sizes_step(std::string_view model, NamedSlots inputs, NamedSlots outputs,
                                 std::vector<Slot> by_value) {
  return std::make_shared<SizesStep>(model, std::move(inputs), std::move(outputs),
                                     std::move(by_value));
}

}  // namespace qnn_ep
