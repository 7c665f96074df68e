// The header from C++: its macros, its linkage, and exceptions and threads around its calls.
#include <gocomm.h>

#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void check(gocomm_status_t status) {
  if (status != GOCOMM_OK) throw std::runtime_error(gocomm_last_error()->message);
}

void require(bool condition, const char *what) {
  if (!condition) throw std::logic_error(what);
}

std::string get(gocomm_t comm, int rank, const char *key) {
  void *value;
  size_t size;
  check(gocomm_get(comm, rank, key, &value, &size, nullptr));
  std::unique_ptr<void, decltype(&gocomm_free)> owner(value, gocomm_free);
  return std::string(static_cast<char *>(value), size);
}

void run() {
  gocomm_config_t config = GOCOMM_CONFIG_INIT;
  gocomm_t comm;
  check(gocomm_init(&config, &comm, nullptr));
  const int rank = gocomm_rank(comm), size = gocomm_size(comm), next = (rank + 1) % size;

  auto neighbour = std::async(std::launch::async, get, comm, next, "name");
  const std::string name = std::to_string(rank);
  check(gocomm_put(comm, "name", name.data(), name.size(), nullptr));
  check(gocomm_commit(comm));
  require(neighbour.get() == std::to_string(next), "the neighbour's name");

  try {
    get(comm, size, "name");
    require(false, "a rank out of range");
  } catch (const std::runtime_error &) {
    require(gocomm_last_error()->status == GOCOMM_ERR_INVALID_ARGUMENT, "its status");
  }

  gocomm_peer_t peer = GOCOMM_PEER_INIT;
  check(gocomm_peer(comm, next, &peer, nullptr));
  require(peer.member == next, "the peer");

  gocomm_event_t event = GOCOMM_EVENT_INIT;
  check(gocomm_notify(comm, &next, 1, nullptr, 0, nullptr));
  check(gocomm_next_event(comm, &event, nullptr));
  require(event.kind == GOCOMM_EVENT_USER, "the event");

  gocomm_message_t message = GOCOMM_MESSAGE_INIT;
  check(gocomm_send(comm, nullptr, 0, next, rank, nullptr));
  check(gocomm_recv(comm, nullptr, 0, GOCOMM_ANY_SOURCE, GOCOMM_ANY_TAG, &message, nullptr));
  require((message.source + 1) % size == rank && message.tag == message.source, "the message");

  std::vector<double> numbers(1000, rank);
  gocomm_request_t request;
  gocomm_opts_t opts = GOCOMM_OPTS_INIT;
  opts.request = &request;
  check(gocomm_allreduce(comm, numbers.data(), numbers.data(), numbers.size(), GOCOMM_FLOAT64, GOCOMM_MAX, &opts));
  check(gocomm_wait(request, nullptr));
  require(numbers == std::vector<double>(1000, size - 1), "the maximum");

  check(gocomm_finalize(comm, nullptr));
}

}  // namespace

int main() try {
  run();
} catch (const std::exception &error) {
  std::cerr << "failed: " << error.what() << '\n';
  return 1;
}
