#include "lockstep/core/hash.hpp"

#include <xxhash.h>

#include <new>

#include "lockstep/core/format.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep {

void Hasher::Free::operator()(XXH3_state_s* state) const {
  XXH3_freeState(state);
}

Hasher::Hasher() : state_(XXH3_createState()) {
  if (!state_) {
    throw std::bad_alloc();
  }
  XXH3_128bits_reset(state_.get());
}

void Hasher::add_bytes(std::span<const std::byte> bytes) {
  if (!bytes.empty()) {
    XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  }
}

void Hasher::add_number(int64_t number) {
  add_bytes(std::as_bytes(std::span(&number, 1)));
}

void Hasher::add_text(std::string_view text) {
  add_number(static_cast<int64_t>(text.size()));
  add_bytes(std::as_bytes(std::span(text)));
}

std::string Hasher::hex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

uint64_t random_key(uint64_t seed, std::string_view name) {
  return XXH64(name.data(), name.size(), seed);
}

}  // namespace lockstep
