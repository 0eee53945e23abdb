// Merge sorted runs of entries (see ranking.cuh). Each row has `p.runs` runs of `p.partials.width`
// entries. Every blockDim.x consecutive runs become one, of which the best `p.out.width` are kept.
//
// An entry's place in the merged run is the number of entries that come before it. Each of the
// lanes along x counts those in one run, by binary search, and y indexes the entries. Runs past the
// last count as runs of padding, so that every place is written.
//
// Upper-case names and types that no header declares are set at compile time by select.py.

#include "ranking.cuh"

KERNEL(Arguments p) {
  const Extent& extent = p.extent;
  u32 fan = blockDim.x, length = p.partials.width, number = blockIdx.x * blockDim.y + threadIdx.y;
  u32 place = number % length, run = number / length % (u32(p.merged_runs) * fan);
  u32 flat_row = number / length / (u32(p.merged_runs) * fan),
      other = run - run % fan + threadIdx.x;
  Row row(extent, flat_row / u32(extent.rows), flat_row % u32(extent.rows));
  bool exists = flat_row / u32(extent.rows) < extent.batches;
  auto entry_at = [&](i64 run, u32 place) {
    return exists && run < p.runs ? load_entry(p.partials, row, run * length + place)
                                  : Entry<i64>::padding();
  };
  wait_for_previous_kernel();
  Entry<i64> entry = entry_at(run, place);
  u32 before = other == run ? place : 0;
  for (u32 stop = other == run ? place : length; before < stop;) {
    u32 middle = (before + stop) / 2;
    Entry<i64> rival = entry_at(other, middle);
    // Padding is the only entry that repeats, and then the earlier run's comes first.
    if (other < run ? !entry.beats(rival) : rival.beats(entry)) before = middle + 1;
    else stop = middle;
  }
  for (int distance = 1; distance < fan; distance *= 2) before += shuffle_xor(before, distance);
  if (exists && threadIdx.x == 0 && before < p.out.width)
    store_entry(p.out, row, run / fan * p.out.width + before, entry);
}
