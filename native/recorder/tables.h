// QNN functions carry no pointer to their owner, so each open channel needs functions of its own.
#pragma once

#include "recorder/channel.h"

namespace qnn_ep::recorder {

// The provider through which a client reaches `channel`. Throws if all tables are taken.
const QnnInterface_t* open_table(std::unique_ptr<Channel> channel);
void close_table(const QnnInterface_t* provider) noexcept;

// The same for the one table that other programs see. It also forwards the functions that are
// newer than our declarations, and it is never closed.
const QnnInterface_t* open_exported_table(std::unique_ptr<Channel> channel);

}  // namespace qnn_ep::recorder
