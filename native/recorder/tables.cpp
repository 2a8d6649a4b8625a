#include "recorder/tables.h"

#include <array>
#include <stdexcept>
#include <utility>

namespace qnn_ep::recorder {
namespace {

constexpr size_t kExported = 0, kTables = 1 + 128;
constexpr size_t kDeclaredSlots = sizeof(QnnEp_Functions_t) / sizeof(void*), kLaterSlots = 61;

using Word = uintptr_t;
// Every argument is a word on the 64-bit ABIs; sixteen also cover an op passed by value.
using AnyFunction = Status (*)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word,
                               Word, Word, Word, Word, Word);

struct Table {
  QnnInterface_t provider;
  AnyFunction later[kLaterSlots];
  Channel* channel;  // Owned, but not freed at exit: clients make calls from their destructors.
};

Table tables[kTables];
std::mutex tables_mutex;

template <size_t N, auto Method, class... Arguments>
Status recorded(Arguments... arguments) {
  return (tables[N].channel->*Method)(arguments...);
}

template <size_t N, size_t Slot, class... Arguments>
Status unrecorded(Arguments... arguments) {
  const auto function =
      reinterpret_cast<Status (*)(Arguments...)>(tables[N].channel->pass_unrecorded(Slot));
  return function ? function(arguments...) : Status{QNN_COMMON_ERROR_NOT_SUPPORTED};
}

// Functions in neither list only ask for something, and go straight to the backend.
/* clang-format off */
#define QNN_EP_RECORDED(F) \
  F(logCreate) F(logSetLogLevel) F(logFree) \
  F(backendCreate) F(backendSetConfig) F(backendRegisterOpPackage) F(backendValidateOpConfig) \
  F(backendFree) F(deviceCreate) F(deviceSetConfig) F(deviceFree) \
  F(profileCreate) F(profileSetConfig) F(profileFree) \
  F(contextCreate) F(contextCreateFromBinary) F(contextCreateFromBinaryWithSignal) \
  F(contextSetConfig) F(contextGetBinarySize) F(contextGetBinary) F(contextFree) \
  F(graphCreate) F(graphRetrieve) F(graphSetConfig) F(graphAddNode) F(graphFinalize) \
  F(graphExecute) F(tensorCreateContextTensor) F(tensorCreateGraphTensor)
#define QNN_EP_UNRECORDED(F) \
  F(contextApplyBinarySection) F(contextCreateFromBinaryListAsync) F(contextFinalize) \
  F(deviceGetInfrastructure) F(globalConfigSet) F(graphCreateSubgraph) F(graphExecuteAsync) \
  F(graphPrepareExecutionEnvironment) F(memRegister) F(signalCreate) \
  F(tensorUpdateContextTensors) F(tensorUpdateGraphTensors)
/* clang-format on */

template <size_t N>
constexpr QnnEp_Functions_t own_functions() {
  QnnEp_Functions_t own{};
#define QNN_EP_RECORD(name) own.name = recorded<N, &Channel::name>;
#define QNN_EP_REPORT(name) \
  own.name = unrecorded<N, offsetof(QnnEp_Functions_t, name) / sizeof(void*)>;
  QNN_EP_RECORDED(QNN_EP_RECORD)
  QNN_EP_UNRECORDED(QNN_EP_REPORT)
  return own;
}

template <size_t... N>
constexpr std::array<QnnEp_Functions_t, kTables> all_own_functions(std::index_sequence<N...>) {
  return {own_functions<N>()...};
}

const QnnInterface_t* fill_table(size_t index, std::unique_ptr<Channel> channel) {
  static constexpr auto own = all_own_functions(std::make_index_sequence<kTables>());
  Table& table = tables[index];
  table.provider = channel->provider();
  QnnEp_Functions_t& functions = table.provider.functions;
  // A function that the backend lacks stays null, since clients test for that.
#define QNN_EP_REPLACE(name) \
  if (functions.name) functions.name = own[index].name;
  QNN_EP_RECORDED(QNN_EP_REPLACE)
  QNN_EP_UNRECORDED(QNN_EP_REPLACE)
  table.channel = channel.release();
  return &table.provider;
}

template <size_t... Later>
void fill_later_slots(std::index_sequence<Later...>) {
  ((tables[kExported].later[Later] = unrecorded<kExported, kDeclaredSlots + Later>), ...);
}

}  // namespace

const QnnInterface_t* open_table(std::unique_ptr<Channel> channel) {
  const std::lock_guard lock(tables_mutex);
  for (size_t index = kExported + 1; index < kTables; ++index) {
    if (!tables[index].channel) return fill_table(index, std::move(channel));
  }
  throw std::runtime_error("sessions of " + std::to_string(kTables - 1) +
                           " other recordings are still open; close some");
}

void close_table(const QnnInterface_t* provider) noexcept {
  const std::lock_guard lock(tables_mutex);
  for (Table& table : tables) {
    if (&table.provider == provider) delete std::exchange(table.channel, nullptr);
  }
}

const QnnInterface_t* open_exported_table(std::unique_ptr<Channel> channel) {
  if (channel->computes()) fill_later_slots(std::make_index_sequence<kLaterSlots>());
  return fill_table(kExported, std::move(channel));
}

}  // namespace qnn_ep::recorder
