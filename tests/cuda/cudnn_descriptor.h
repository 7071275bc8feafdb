// What the double of cuDNN keeps of a backend descriptor: its kind, and each attribute as it was
// set.
#pragma once

#include <cudnn.h>

#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "tests/cuda/runtime_double.h"

namespace lockstep::doubles {

struct Descriptor {
  struct Attribute {
    int64_t count = 0;
    std::vector<char> bytes;
    std::vector<std::shared_ptr<const Descriptor>> children;  // Copies, in place of bytes.
  };

  bool Has(cudnnBackendAttributeName_t name) const { return attributes.contains(name); }

  const Attribute& At(cudnnBackendAttributeName_t name) const {
    Require(Has(name), "a descriptor has the attributes that its kind needs");
    return attributes.at(name);
  }

  template <typename T>
  std::vector<T> List(cudnnBackendAttributeName_t name) const {
    const Attribute& attribute = At(name);
    Require(attribute.bytes.size() == attribute.count * sizeof(T), "an attribute has its own type");
    std::vector<T> values(attribute.count);
    std::memcpy(static_cast<void*>(values.data()), attribute.bytes.data(), attribute.bytes.size());
    return values;
  }
  template <typename T>
  T Get(cudnnBackendAttributeName_t name) const {
    return List<T>(name).at(0);
  }
  bool Flag(cudnnBackendAttributeName_t name) const { return Has(name) && Get<char>(name) != 0; }

  const Descriptor& Child(cudnnBackendAttributeName_t name) const {
    return *At(name).children.at(0);
  }

  cudnnBackendDescriptorType_t kind;
  bool finalized = false;
  std::map<cudnnBackendAttributeName_t, Attribute> attributes;
};

}  // namespace lockstep::doubles
