// Runs a model from `qnn-ep compile` on Qualcomm's stock provider, with no Python.
//
//   app PROVIDER_LIBRARY MODEL OUTPUT NAME:SHAPE:FILE... [OPTION=VALUE ...]
//
// MODEL is a compiled file, or the manifest of several. Each input is given as in
// `input_ids:1x17:ids.raw`, and its file holds raw values. OUTPUT gets the first output's.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <regex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

using std::filesystem::path;
using Shape = std::vector<int64_t>;
using ProviderOptions = std::unordered_map<std::string, std::string>;
const std::string kProvider = "QNNExecutionProvider";

struct Input {
  Shape shape;
  path file;
};
using Inputs = std::map<std::string, Input>;

const Input& input_named(const Inputs& inputs, const std::string& name) {
  const auto found = inputs.find(name);
  if (found == inputs.end()) throw std::runtime_error("the input '" + name + "' is not given");
  return found->second;
}

bool is_at_most(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), std::less_equal<>());
}

// A manifest lists the smallest file first.
path pick_file(const path& manifest, const Inputs& inputs) {
  const auto content = nlohmann::json::parse(std::ifstream(manifest));
  for (const auto& entry : content.at("files")) {
    const auto fits = [&](const nlohmann::json& input) {
      const Shape& shape = input_named(inputs, input.at("name")).shape;
      return is_at_most(input.at("least"), shape) && is_at_most(shape, input.at("most"));
    };
    if (std::all_of(entry.at("inputs").begin(), entry.at("inputs").end(), fits)) {
      return manifest.parent_path() / std::filesystem::u8path(entry.at("file").get<std::string>());
    }
  }
  throw std::runtime_error("no file of the manifest takes inputs of these sizes");
}

Ort::Session open_on_npu(Ort::Env& env, const path& model, const ProviderOptions& options) {
  for (const Ort::ConstEpDevice& device : env.GetEpDevices()) {
    if (device.EpName() != kProvider) continue;
    Ort::SessionOptions settings;
    settings.AppendExecutionProvider_V2(env, {device}, options);
    return Ort::Session(env, model.c_str(), settings);
  }
  throw std::runtime_error("Qualcomm's provider has found no device");
}

Ort::Value read_tensor(const Input& input, ONNXTensorElementDataType type) {
  Ort::AllocatorWithDefaultOptions allocator;
  auto tensor = Ort::Value::CreateTensor(allocator, input.shape.data(), input.shape.size(), type);
  const size_t size = tensor.GetTensorSizeInBytes();
  if (std::filesystem::file_size(input.file) != size) {
    throw std::runtime_error(input.file.string() + " must have " + std::to_string(size) + " bytes");
  }
  std::ifstream reader(input.file, std::ios::binary);
  if (!reader.read(static_cast<char*>(tensor.GetTensorMutableRawData()), size)) {
    throw std::runtime_error("cannot read " + input.file.string());
  }
  return tensor;
}

void run(Ort::Session& session, const Inputs& inputs, const path& output_file) {
  Ort::IoBinding binding(session);
  const std::vector<std::string> names = session.GetInputNames();
  for (size_t index = 0; index < names.size(); ++index) {
    const auto type = session.GetInputTypeInfo(index).GetTensorTypeAndShapeInfo().GetElementType();
    binding.BindInput(names[index].c_str(), read_tensor(input_named(inputs, names[index]), type));
  }
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  binding.BindOutput(session.GetOutputNames()[0].c_str(), memory);
  session.Run(Ort::RunOptions(), binding);

  const std::vector<Ort::Value> outputs = binding.GetOutputValues();
  std::ofstream writer(output_file, std::ios::binary);
  writer.write(static_cast<const char*>(outputs[0].GetTensorRawData()),
               outputs[0].GetTensorSizeInBytes());
  if (!writer.flush()) throw std::runtime_error("cannot write the output file");
}

Shape parse_shape(const std::string& text) {
  Shape shape;
  std::istringstream sizes(text);
  for (std::string size; std::getline(sizes, size, 'x');) shape.push_back(std::stoll(size));
  return shape;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5) throw std::runtime_error("give PROVIDER_LIBRARY MODEL OUTPUT NAME:SHAPE:FILE...");
  Inputs inputs;
  ProviderOptions options{{"backend_type", "htp"}};
  for (const std::string& word : std::vector<std::string>(argv + 4, argv + argc)) {
    if (std::smatch parts; std::regex_match(word, parts, std::regex("(\\w+)=(.*)"))) {
      options[parts[1]] = parts[2];
    } else if (std::regex_match(word, parts, std::regex("(.+):([0-9x]*):(.+)"))) {
      inputs[parts[1]] = {parse_shape(parts[2]), parts[3].str()};
    } else {
      throw std::runtime_error("'" + word + "' is neither NAME:SHAPE:FILE nor OPTION=VALUE");
    }
  }
  const path given = argv[2];
  const path model = given.extension() == ".json" ? pick_file(given, inputs) : given;
  Ort::Env env;
  env.RegisterExecutionProviderLibrary(kProvider.c_str(), path(argv[1]).native());
  Ort::Session session = open_on_npu(env, model, options);
  run(session, inputs, argv[3]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
