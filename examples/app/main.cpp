// Runs a model from `qnn-ep compile` on Qualcomm's stock provider, with no Python.
//
//   app PROVIDER_LIBRARY MODEL INPUT OUTPUT [OPTION=VALUE ...]
//
// The model has one float32 input. INPUT holds its raw values, and OUTPUT gets the first output's.
#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

using std::filesystem::path;
using ProviderOptions = std::unordered_map<std::string, std::string>;
const std::string kProvider = "QNNExecutionProvider";

Ort::Session open_on_npu(Ort::Env& env, const path& model, const ProviderOptions& options) {
  for (const Ort::ConstEpDevice& device : env.GetEpDevices()) {
    if (device.EpName() != kProvider) continue;
    Ort::SessionOptions settings;
    settings.AppendExecutionProvider_V2(env, {device}, options);
    return Ort::Session(env, model.c_str(), settings);
  }
  throw std::runtime_error("Qualcomm's provider has found no device");
}

void run(Ort::Session& session, const path& input_file, const path& output_file) {
  const auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  Ort::AllocatorWithDefaultOptions allocator;
  Ort::Value input = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  const size_t size = input.GetTensorSizeInBytes();
  if (std::filesystem::file_size(input_file) != size) {
    throw std::runtime_error("the input file must have " + std::to_string(size) + " bytes");
  }
  std::ifstream reader(input_file, std::ios::binary);
  if (!reader.read(static_cast<char*>(input.GetTensorMutableRawData()), size)) {
    throw std::runtime_error("cannot read the input file");
  }

  const std::string names[] = {session.GetInputNames()[0], session.GetOutputNames()[0]};
  const char *input_name = names[0].c_str(), *output_name = names[1].c_str();
  const auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);

  std::ofstream writer(output_file, std::ios::binary);
  writer.write(static_cast<const char*>(outputs[0].GetTensorRawData()),
               outputs[0].GetTensorSizeInBytes());
  if (!writer.flush()) throw std::runtime_error("cannot write the output file");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5) throw std::runtime_error("give PROVIDER_LIBRARY MODEL INPUT OUTPUT");
  ProviderOptions options{{"backend_type", "htp"}};
  for (const std::string& pair : std::vector<std::string>(argv + 5, argv + argc)) {
    const size_t sign = pair.find('=');
    if (sign == std::string::npos) throw std::runtime_error("'" + pair + "' is not OPTION=VALUE");
    options[pair.substr(0, sign)] = pair.substr(sign + 1);
  }
  Ort::Env env;
  env.RegisterExecutionProviderLibrary(kProvider.c_str(), path(argv[1]).native());
  Ort::Session session = open_on_npu(env, argv[2], options);
  run(session, argv[3], argv[4]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
