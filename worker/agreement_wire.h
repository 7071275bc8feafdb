// The form in which ranks' offers and rank 0's plan go through the rendezvous.
//
// An entry is a line of two words and then a serialized message. Workers of release 1ade06b write
// and read only the line, and may share a generation with newer ones during an upgrade. Nothing but
// this file knows of the line.
#pragma once

#include <string>

#include "proto/device_agreement.pb.h"

namespace lockstep {

std::string Encode(const v1::DeviceOffer& offer);
v1::DeviceOffer DecodeOffer(const std::string& entry);

std::string Encode(const v1::DevicePlan& plan);
v1::DevicePlan DecodePlan(const std::string& entry);

}  // namespace lockstep
