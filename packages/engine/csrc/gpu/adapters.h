// The adapters that a session keeps on the device, known by where the host has them.
#pragma once

#include <vector>

#include "gpu/workspace.h"

namespace mk::gpu {

class KeptAdapters {
 public:
  // Widens `work.ranks` if it must, so that no step has to.
  void keep(Workspace& work, const mk_adapter& adapter);
  void forget(const mk_adapter& adapter);

  // For each of a checked step's adapters, its data on the device; null if no row names it.
  const std::vector<const char*>& table(const mk_step& step);

 private:
  struct Kept {
    mk_adapter host;
    Device::Memory memory;
  };

  std::vector<Kept>::iterator find(const mk_adapter& adapter);

  std::vector<Kept> kept_;
  std::vector<const char*> table_;
  Device::Memory ranks_;
};

}  // namespace mk::gpu
