// The steps that copy data into and out of padding. Each does what some ONNX nodes do, in one pass.
#pragma once

#include <map>

#include "run/runner.h"

namespace qnn_ep {

// A Gather along each of some axes. `indices` has the slot of a vector of int64 for each of them.
std::shared_ptr<Step> gather_step(Slot data, std::map<size_t, Slot> indices, Slot result);

std::shared_ptr<Step> concat_step(std::vector<Slot> parts, int64_t axis, Slot result);

// A ScatterND, which writes nothing but the updates if the result is bound to `data`.
//
// `kept` is for a cache of [batch, heads, rows, depth]. It holds a flag for each row of each batch
// entry of the result, which may have more rows than `data`. The others are zeroed.
std::shared_ptr<Step> scatter_step(Slot data, Slot indices, Slot updates, std::optional<Slot> kept,
                                   Slot result);

// Turns down a run in which one of these outputs is bound to its input. Each is (input, output).
std::shared_ptr<Step> unbound_step(std::vector<std::pair<Slot, Slot>> pairs);

}  // namespace qnn_ep
