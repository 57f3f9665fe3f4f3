// Most of a block's shared memory is one ring of slots. A job takes a slot for each packet of its weights, and then one
// for its products. Weights depend on nothing, so the producers run ahead of the stages, as far as the ring has room.
//
// Slots differ in size. Every warp takes the same slots in the same order, so each works out their places by itself.
#pragma once
#include "stage.h"

// Slots use the barriers in turn. With twice as many, none can flip a second time while a slow warp waits for the
// first.
constexpr int MAX_SLOTS = 16, RING_BARRIERS = 2 * MAX_SLOTS;

// `full` tells a slot's readers that its bytes have landed, and `empty` tells the producers that they have been read.
// Every lane that reads arrives for itself. One lane a warp is no faster, and racecheck cannot follow it.
struct RingBarriers {
  uint64_t full[RING_BARRIERS], empty[RING_BARRIERS];

  DEVICE void init() {
    for (int i = 0; i < RING_BARRIERS; i++) mbarrier_init(full + i, COPY_ARRIVALS), mbarrier_init(empty + i, THREADS);
    fence_before_copies();
  }
};

// A barrier's phase flips each time it completes. On a new one, waiting for phase 1 passes at once.
//
// Unlike a wait for another block, this one cannot be given up: the block's warps would fall out of step. It ends
// whenever those do, so its own bound is only there so that a bug cannot hang the GPU. That bound has 1,024 times the
// tries of `poll`, and ends in a trap, which costs the process its CUDA context.
DEVICE void await_phase(uint64_t* barrier, uint32_t phase) {
  uint32_t spins = 0;
  bool waits;
  do waits = __any_sync(ALL_LANES, !mbarrier_has_passed(barrier, phase));
  while (waits && ++spins < 1u << 31);
  if (waits) __trap();
}

struct Slot {
  uint32_t number;
  char* memory;
};

// One warp's place in the ring. Shared memory starts with the barriers, and the ring runs from `begin` to `end`.
struct Ring {
  int begin, end;
  int next = begin;
  uint32_t taken = 0;

  static DEVICE RingBarriers& barriers() { return *reinterpret_cast<RingBarriers*>(shared_memory()); }
  static DEVICE void await_full(uint32_t slot) {
    await_phase(barriers().full + slot % RING_BARRIERS, slot / RING_BARRIERS % 2);
  }

  // A slot that does not fit at the end goes to the beginning.
  DEVICE Slot take(int bytes) {
    const int at = next + bytes > end ? begin : next;
    next = at + bytes;
    return {taken++, shared_memory() + at};
  }

  // A copy is not ordered behind loads that are still queued, and would overwrite the slot under them. A fence would
  // also wait for the job's input; an address that depends on what was `loaded` waits for that alone.
  DEVICE void release(Slot slot, uint32_t loaded = 0) const {
    const uint32_t opaque_zero = end >> 30;  // always 0, but the compiler cannot fold it away
    mbarrier_arrive(barriers().empty + slot.number % RING_BARRIERS + (loaded & opaque_zero));
  }
};

// One of the warps that take turns to fill the slots.
class Producer {
  Ring ring;
  int turn;
  // Places are counted on from lap to lap here. Lane i remembers where the slot of barriers i starts.
  uint32_t laps = 0, own_start = 0;
  uint32_t oldest = 0, oldest_start;  // the first slot that may still be in use

 public:
  DEVICE Producer(Ring ring, int turn) : ring(ring), turn(turn), oldest_start(ring.begin) {}

  // Waits until a slot of `size` bytes is free, and starts copying `bytes` to it.
  DEVICE void fill(int size, const char* from, int bytes, uint32_t copies_in_flight) {
    const uint32_t room = ring.end - ring.begin;
    if (ring.next + size > ring.end) laps += room;
    const Slot slot = ring.take(size);
    const uint32_t end = laps + ring.next;
    if (lane_index() == slot.number % RING_BARRIERS) own_start = end - size;
    if (slot.number % COPYING_WARPS != turn) return;
    while (end - oldest_start > room || slot.number - oldest >= MAX_SLOTS) {
      oldest_start = __shfl_sync(ALL_LANES, own_start, (oldest + 1) % RING_BARRIERS);
      await_phase(Ring::barriers().empty + oldest % RING_BARRIERS, oldest / RING_BARRIERS % 2), oldest++;
    }
    // A burst of copies would queue up in front of the activations, which every block is waiting for.
    if (slot.number - oldest >= copies_in_flight) Ring::await_full(slot.number - copies_in_flight);
    start_copy(slot.memory, from, bytes, Ring::barriers().full + slot.number % RING_BARRIERS);
  }
};
