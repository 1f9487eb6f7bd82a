#include "session/root_io.hpp"

#include <algorithm>
#include <future>
#include <nlohmann/json.hpp>

#include "lockstep/data/shared_work.hpp"

namespace lockstep {
namespace {

void broadcast_work(World& world, SharedWork& work) {
  using nlohmann::json;
  std::map<std::string, int64_t> sizes;
  for (const auto& [key, file] : work.files) {
    sizes[key] = file->size();
  }
  std::string packed;
  json::to_msgpack(json::array({work.texts, sizes}), packed);
  world.broadcast(packed);
  const json contents = json::from_msgpack(packed);
  contents[0].get_to(work.texts);
  contents[1].get_to(sizes);

  std::vector<std::byte> piece;
  for (const auto& [key, bytes] : sizes) {
    if (!world.is_root()) {
      work.add_file(key, bytes, [&](std::span<std::byte> next) { world.broadcast(next); });
      continue;
    }
    for (int64_t done = 0; done < bytes; done += SharedWork::piece_bytes) {
      piece.resize(std::min(SharedWork::piece_bytes, bytes - done));
      work.files[key]->read(done, piece);
      world.broadcast(piece);
    }
  }
}

// This thread answers the other ranks meanwhile.
void wait_for_work(World& world, const std::function<void()>& action) {
  std::future<void> work = std::async(std::launch::async, action);
  world.wait_for_disk(
      [&] { return work.wait_for(std::chrono::seconds(0)) == std::future_status::ready; },
      SharedWork::progress, "the run's files");
  work.get();
}

}  // namespace

void run_root_io(World& world, const std::function<void()>& action) {
  world.on_root([&] { wait_for_work(world, action); });
}

void open_after_root(World& world, const std::string& recipe, const std::function<void()>& open) {
  if (world.size() == 1) {
    return world.together(open);
  }
  SharedWork work;
  run_root_io(world, open);
  broadcast_work(world, work);
  std::string root_recipe = recipe;
  world.broadcast(root_recipe);
  if (recipe != root_recipe) {
    work.texts.clear();
    work.files.clear();
  }
  world.together([&] {
    if (!world.is_root()) {
      wait_for_work(world, open);
    }
  });
}

}  // namespace lockstep
