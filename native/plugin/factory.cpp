// The two symbols that make the extension module an ONNX Runtime plugin.
#include "backend/shared_memory.h"
#include "plugin/provider.h"

namespace qnn_ep {
namespace {

constexpr uint32_t kQualcommAcpiId = 'Q' | 'C' << 8 | 'O' << 16 | 'M' << 24;
constexpr uint32_t kQualcommPciId = 0x5143;

// ONNX Runtime does not find the NPU of a Linux board. This lives as long as the factory.
const OrtHardwareDevice* unlisted_npu() {
  static OrtHardwareDevice* const npu = [] {
    OrtHardwareDevice* made = nullptr;
    check(ort.CreateHardwareDevice(OrtHardwareDeviceType_NPU, kQualcommAcpiId, 0, "Qualcomm",
                                   nullptr, &made));
    return made;
  }();
  return npu;
}

// Under the name and vendor that Qualcomm's provider has for it.
const OrtMemoryInfo* shared_memory_info() {
  static OrtMemoryInfo* const info = [] {
    OrtMemoryInfo* made = nullptr;
    check(ort.CreateMemoryInfo_V2("QnnHtpShared", OrtMemoryInfoDeviceType_CPU, kQualcommPciId, 0,
                                  OrtDeviceMemoryType_HOST_ACCESSIBLE, 0, OrtDeviceAllocator,
                                  &made));
    return made;
  }();
  return info;
}

OrtAllocator make_shared_memory_allocator() {
  OrtAllocator allocator;
  allocator.Alloc = [](OrtAllocator*, size_t size) { return shared_memory::allocate(size); };
  allocator.Free = [](OrtAllocator*, void* data) { shared_memory::release(data); };
  allocator.Info = [](const OrtAllocator*) {
    return shared_memory_info(); /* Made already. */
  };
  return allocator;
}

// Qualcomm's NPU where there is one, and else the CPU, which every machine has.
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
  return platform::has_npu_file() ? unlisted_npu() : cpu;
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
      if (shared_memory::is_available()) {
        check(ort.EpDevice_AddAllocatorInfo(*chosen, shared_memory_info()));
      }
    });
  };
  factory.CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*,
                        const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* options,
                        const OrtLogger*, OrtEp** ep) {
    return guarded([&] { *ep = Provider::open(options).release(); });
  };
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* ep) { delete static_cast<Provider*>(ep); };
  factory.ValidateCompiledModelCompatibilityInfo =
      [](OrtEpFactory*, const OrtHardwareDevice* const*, size_t, const char* info,
         OrtCompiledModelCompatibility* verdict) {
        return guarded([&] {
          *verdict = with_python([&] {
            const auto rate =
                py::module_::import("qnn_ep.provider.context.compatibility").attr("rate_here");
            return static_cast<OrtCompiledModelCompatibility>(rate(decode(info)).cast<int>());
          });
        });
      };
  factory.CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                               OrtAllocator** allocator) -> OrtStatus* {
    static OrtAllocator shared = make_shared_memory_allocator();
    *allocator = info && shared_memory::is_available() ? &shared : nullptr;
    return nullptr;
  };
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) {};
  // The provider has no copies or streams of its own, but ONNX Runtime calls these regardless.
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
