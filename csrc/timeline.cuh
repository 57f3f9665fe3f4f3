// In-kernel timing for `dpa bench kernels`: the first job of each stage notes when it passes each mark.
#pragma once
#include "stage.h"

enum Mark { STARTED, WEIGHTS_READY, INPUT_READY, MULTIPLIED, PUBLISHED, MARKS };

struct Timeline {
  uint64_t* marks = nullptr;

  DEVICE Timeline(const Chunk& chunk, Job job, int step) {
    if (chunk.timeline && (threadIdx.x % THREADS | job.tile | job.window) == 0)
      marks = chunk.timeline + (step * chunk.stage_count + job.stage) * MARKS;
  }

  DEVICE void mark(Mark which, bool wanted = true) const {
    if (marks && wanted) marks[which] = nanoseconds();
  }
};
