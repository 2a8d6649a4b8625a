// The two symbols that make the extension module an ONNX Runtime plugin.
#include "plugin/provider.h"

namespace qnn_ep {
namespace {

constexpr uint32_t kQualcommAcpiId = 'Q' | 'C' << 8 | 'O' << 16 | 'M' << 24;
constexpr uint32_t kQualcommPciId = 0x5143;

// Qualcomm's NPU where ONNX Runtime knows of one, and else the CPU, which every machine has.
const OrtHardwareDevice* choose_device(const OrtHardwareDevice* const* devices, size_t count) {
  const OrtHardwareDevice* cpu = nullptr;
  for (size_t i = 0; i < count; ++i) {
    const OrtHardwareDeviceType type = ort.HardwareDevice_Type(devices[i]);
    const uint32_t vendor = ort.HardwareDevice_VendorId(devices[i]);
    if (type == OrtHardwareDeviceType_NPU &&
        (vendor == kQualcommAcpiId || vendor == kQualcommPciId)) {
      return devices[i];
    }
    if (type == OrtHardwareDeviceType_CPU && !cpu) cpu = devices[i];
  }
  return cpu;
}

OrtEpFactory make_factory() {
  OrtEpFactory factory;
  factory.GetName = [](const OrtEpFactory*) { return kProviderName; };
  factory.GetVendor = [](const OrtEpFactory*) { return "qnn_ep"; };
  factory.GetVendorId = [](const OrtEpFactory*) { return uint32_t{0}; };
  factory.GetVersion = [](const OrtEpFactory*) { return QNN_EP_VERSION; };
  factory.GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                                   size_t count, OrtEpDevice** chosen, size_t room, size_t* used) {
    *used = 0;
    return guarded([&] {
      const OrtHardwareDevice* device = choose_device(devices, count);
      if (!device || room == 0) return;
      check(ort.CreateEpDevice(self, device, nullptr, nullptr, chosen));
      *used = 1;
    });
  };
  factory.CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*,
                        const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* options,
                        const OrtLogger*, OrtEp** ep) {
    return guarded([&] { *ep = Provider::open(options).release(); });
  };
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* ep) { delete static_cast<Provider*>(ep); };
  // The provider has no memory or streams of its own, but ONNX Runtime calls these regardless.
  factory.CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                               OrtAllocator** allocator) -> OrtStatus* {
    *allocator = nullptr;
    return nullptr;
  };
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) {};
  factory.CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  factory.IsStreamAware = [](const OrtEpFactory*) { return false; };
  return factory;
}

}  // namespace

QNN_EP_EXPORT OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger*,
                                           OrtEpFactory** factories, size_t room,
                                           size_t* count) noexcept {
  *count = 0;
  if (OrtStatus* status = load_ort_functions(*base)) return status;
  if (room == 0) return ort.CreateStatus(ORT_FAIL, "no room for qnn_ep's factory");
  // Static, because open sessions still call it after the library has been unregistered.
  static OrtEpFactory factory = make_factory();
  factories[(*count)++] = &factory;
  return nullptr;
}

QNN_EP_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory*) noexcept { return nullptr; }

}  // namespace qnn_ep
