// Checks every access of a kernel: its bounds, its alignment, and that it races with no other.
//
// Kernels are compiled with -fsanitize=thread,bounds, and this file stands in for the sanitizers'
// libraries. Two accesses race if one writes and no barrier lies between them, whichever ran first.

namespace sim {

constexpr int POISON = 0xff;  // a NaN in every float type
constexpr size_t STATIC_SHARED_LIMIT = 48 << 10;
constexpr Word IN_FLIGHT = (Word(1) << 52) - 1;  // the tick of a copy that has not been waited for

enum Kind { READ, WRITE, ATOMIC };
const char* const VERBS[] = {"reads", "writes", "atomically updates"};

struct Access {
  Word tick : 52, thread : 10, kind : 2;  // tick 0: none
};

// Two readers are enough: a writer can be only one of them.
struct Cell {
  Access write, reads[2];
};

struct Region {
  const char* name;
  char* start;
  size_t size;
  bool shared, read_only, written;
  Word poisoned;  // the tick of the block that last used this shared array
  Cell* cells;    // one for each 1 << shift bytes, which is the narrowest access so far
  int shift;
};

Region *regions, *dynamic_region;
int region_count;
size_t image_size, shared_limit, static_shared_used;
bool fenced;  // A kernel with fences orders its accesses in ways that this cannot follow.

bool is_local(const char* address) { return size_t(address - current->fiber->stack) < STACK; }

[[noreturn]] void report_overrun(const char* address, size_t size, Kind kind) {
  const Region* nearest = nullptr;
  long least = 1 << 27;
  for (const Region* r = regions; r < regions + region_count; ++r) {
    long distance = address < r->start ? r->start - address : address - r->start - long(r->size);
    if (distance < least) least = distance, nearest = r;
  }
  if (!nearest) fail("out of bounds: it %s address %p, which is in no array", VERBS[kind], address);
  fail("out of bounds: it %s %zu bytes at offset %td of %s, which has %zu bytes", VERBS[kind], size,
       address - nearest->start, nearest->name, nearest->size);
}

void poison(Region* region) {
  if (!region->poisoned && region != dynamic_region) {
    static_shared_used += region->size;
    if (static_shared_used > STATIC_SHARED_LIMIT)
      fail("it has %zu bytes of static shared memory, and %zu are allowed; use extern __shared__",
           static_shared_used, STATIC_SHARED_LIMIT);
    if (static_shared_used + dynamic_region->size > shared_limit)
      fail("it needs %zu bytes of shared memory, and %zu are allowed",
           static_shared_used + dynamic_region->size, shared_limit);
  }
  region->poisoned = block_tick;
  memset(region->start, POISON, region->size);
}

// The array that holds an access, or null for a local or for one of the program's own variables.
// With `word_of` the access may stick out of a shared array, to the end of its last word.
inline Region* locate(const char* address, size_t size, Kind kind, bool word_of = false) {
  if (!current || is_local(address)) return nullptr;
  for (Region* r = regions; r < regions + region_count; ++r) {
    size_t offset = address - r->start;
    if (offset >= r->size) continue;
    if (size > (word_of ? (r->size + 3) & ~size_t(3) : r->size) - offset) break;
    if (r->shared && r->poisoned != block_tick) poison(r);
    if (kind != READ && r->read_only) fail("it writes to %s, which is const", r->name);
    r->written |= kind != READ;
    return r;
  }
  if (size_t(address - image) < image_size) return nullptr;
  report_overrun(address, size, kind);
}

void check_alignment(const void* address, size_t size, Kind kind, const Region* region) {
  if (!(size_t(address) & (size - 1))) return;
  if (!region) fail("misaligned access: it %s %zu bytes of a local array", VERBS[kind], size);
  fail("misaligned access: it %s %zu bytes at offset %td of %s", VERBS[kind], size,
       (const char*)address - region->start, region->name);
}

void refine(Region* region, int shift) {
  auto bytes = [&](int by) { return ((region->size >> by) + 1) * sizeof(Cell); };
  Cell* cells = (Cell*)reserve(bytes(shift), PROT_READ | PROT_WRITE);
  if (region->cells) {
    for (size_t i = 0; i <= region->size >> shift; ++i) {
      const Cell& old = region->cells[i >> (region->shift - shift)];
      if (old.write.tick || old.reads[0].tick) cells[i] = old;
    }
    munmap(region->cells, bytes(region->shift));
  }
  region->cells = cells, region->shift = shift;
}

// Whether something keeps an earlier access before all that the current thread does from now on.
inline bool is_ordered(Access earlier, const Region* region) {
  if (earlier.tick < block_tick) return region->shared || !earlier.tick;
  if (earlier.tick < barrier_tick) return true;
  int self = number(current);
  if (earlier.thread == self) return earlier.tick != IN_FLIGHT;
  return earlier.thread / 32 == self / 32 && earlier.tick < current->met[earlier.thread % 32];
}

struct Race {
  Access earlier;
  Kind kind;
  const Region* region;
  const char* address;
  const void* place;
};

[[noreturn]] void report(const Race& race) {
  place = race.place;
  const char *verb = VERBS[race.kind], *other_verb = VERBS[race.earlier.kind];
  const char* name = race.region->name;
  ptrdiff_t offset = race.address - race.region->start;
  if (race.earlier.tick == IN_FLIGHT)
    fail("it %s offset %td of %s before the wait for an asynchronous copy to there", verb, offset,
         name);
  if (race.earlier.tick < block_tick)
    fail("a race between blocks: it %s offset %td of %s, which another block %s", verb, offset,
         name, other_verb);
  uint3 other = threads[race.earlier.thread].index;
  fail("a race, so a barrier is missing: it %s offset %td of %s, which thread (%u, %u, %u) %s",
       verb, offset, name, other.x, other.y, other.z, other_verb);
}

// A write that changes nothing is harmless, as when several threads store one result. The hook
// runs before the store, so the verdict waits until the next write or change of thread.
struct {
  Race race;
  size_t size;
  char before[16];
} suspect;

inline void settle_write() {
  if (suspect.size && memcmp(suspect.race.address, suspect.before, suspect.size))
    report(suspect.race);
  suspect.size = 0;
}

void conflict(const Race& race, size_t size, bool excusable) {
  if (fenced && race.earlier.tick != IN_FLIGHT) return;
  if (!excusable || size > sizeof suspect.before || race.earlier.tick == IN_FLIGHT) report(race);
  suspect.race = race, suspect.size = size;
  memcpy(suspect.before, race.address, size);
}

inline Cell* cells_at(Region* region, const char* address, size_t size) {
  size_t offset = address - region->start;
  int shift = __builtin_ctzl(offset | size | 16);
  if (!region->cells || shift < region->shift) refine(region, shift);
  return region->cells + (offset >> region->shift);
}

inline void track(Region* region, const char* address, size_t size, Kind kind, Word tick) {
  if (region->read_only) return;
  if (kind != READ) settle_write();
  Access access = {tick, Word(number(current)), Word(kind)};
  Cell* cell = cells_at(region, address, size);
  for (Cell* end = cell + (size >> region->shift); cell < end; ++cell) {
    auto check = [&](Access earlier) {
      if (!is_ordered(earlier, region) && !(kind == ATOMIC && earlier.kind == ATOMIC))
        conflict({earlier, kind, region, address, place}, size, kind == WRITE && tick != IN_FLIGHT);
    };
    check(cell->write);
    if (kind == READ) {
      if (is_ordered(cell->reads[0], region)) cell->reads[0] = access;
      else if (is_ordered(cell->reads[1], region) ||
               cell->reads[1].thread / 32 == cell->reads[0].thread / 32)
        cell->reads[1] = access;
    } else {
      check(cell->reads[0]);
      check(cell->reads[1]);
      // Of several atomic updates, an unordered one is the one that a later access must not miss.
      if (kind == WRITE || is_ordered(cell->write, region)) cell->write = access;
    }
  }
}

inline Region* touch(const void* address, size_t size, Kind kind, bool aligned) {
  Region* region = locate((const char*)address, size, kind);
  if (region) {
    if (aligned) check_alignment(address, size, kind, region);
    track(region, (const char*)address, size, kind, now);
  }
  return region;
}

void* dynamic_shared() { return dynamic_region->start; }
void fence() { fenced = true; }

void* copy_bytes(void* to, const void* from, Word size) {
  SIM_CALLED();
  if (size) touch(from, size, READ, false), touch(to, size, WRITE, false);
  return memmove(to, from, size);
}

void* fill_bytes(void* to, int byte, Word size) {
  SIM_CALLED();
  if (size) touch(to, size, WRITE, false);
  return memset(to, byte, size);
}

void move(void* to, const void* from, int size, Word room) {
  SIM_CALLED();
  if (!touch(from, size, READ, true)) check_alignment(from, size, READ, nullptr);
  if (!touch(to, size, WRITE, true)) check_alignment(to, size, WRITE, nullptr);
  if (room < Word(size)) fail("out of bounds: a move of %d bytes overruns a local array", size);
  memmove(to, from, size);
}

// A compare-and-swap is not tracked: its loop starts with a plain read, and may span neighbours.
void begin_atomic(void* old, const void* address, int size, bool swaps) {
  SIM_CALLED();
  settle_write();
  if (random_below(swaps ? 4 : 64) == 0) {  // lets a swap fail, and a thread that spins be released
    wake(current);
    suspend();
  }
  const char* start = (const char*)address;
  if (is_local(start)) fail("an atomic operation needs global or shared memory, not a local");
  if (Region* region = locate(start, size, ATOMIC, swaps)) {
    check_alignment(address, size, ATOMIC, region);
    if (!swaps) track(region, start, size, ATOMIC, now);
  }
  memcpy(old, address, size);
}

void end_atomic(void* address, const void* value, int size) { memcpy(address, value, size); }

bool is_shared(const void* address) {
  const Region* region = locate((const char*)address, 1, ATOMIC, true);
  return region && region->shared;
}

float flushed(float x) { return x > -0x1p-126f && x < 0x1p-126f ? x * 0 : x; }

struct Copy {
  Region* region;
  char* to;
  int size, group;
  char bytes[16];
};

struct Copies {
  Copy* pending;
  int count, capacity, committed;
} copies[MAX_THREADS];

void copy_async(void* shared, const void* global, int size) {
  SIM_CALLED();
  Region *source = touch(global, size, READ, true), *target = locate((char*)shared, size, WRITE);
  if (!source || source->shared || !target || !target->shared)
    fail("an asynchronous copy must go from global to shared memory");
  check_alignment(shared, size, WRITE, target);
  track(target, (char*)shared, size, WRITE, IN_FLIGHT);
  Copies& own = copies[number(current)];
  if (own.count == own.capacity) {
    own.capacity = 2 * own.capacity + 8;
    own.pending = (Copy*)realloc(own.pending, own.capacity * sizeof(Copy));
    if (!own.pending) fail("the simulator is out of memory");
  }
  Copy& copy = own.pending[own.count++] = {target, (char*)shared, size, own.committed, {}};
  memcpy(copy.bytes, global, size);
}

void commit_copies() { ++copies[number(current)].committed; }

void land(const Copy& copy, Access access) {
  memcpy(copy.to, copy.bytes, copy.size);
  Cell* cell = cells_at(copy.region, copy.to, copy.size);
  for (int i = 0; i < copy.size >> copy.region->shift; ++i) cell[i].write = access;
}

void wait_copies(int groups_left) {
  settle_write();
  Copies& own = copies[number(current)];
  int kept = 0;
  for (Copy* copy = own.pending; copy < own.pending + own.count; ++copy) {
    if (copy->group < own.committed - groups_left) land(*copy, {now, Word(number(current)), WRITE});
    else own.pending[kept++] = *copy;
  }
  own.count = kept;
}

// A block may end with copies under way, which must not trouble the next.
void drop_copies() {
  for (Copies* own = copies; own < copies + thread_count; ++own)
    while (own->count) land(own->pending[--own->count], {});
}

// The layouts in which the compiler describes a failed subscript.
struct TypeDescription {
  unsigned short kind, info;  // of an integer: log2(bits) << 1 | is signed
  char name[1];
};
struct BoundsDescription {
  const char* file;
  unsigned line, column;
  const TypeDescription *array, *index;
};

}  // namespace sim

#define SIM_HOOK(name, kind, size, aligned, ...)                \
  extern "C" void __tsan_##name(void* address, ##__VA_ARGS__) { \
    SIM_CALLED();                                               \
    sim::touch(address, size, sim::kind, aligned);              \
  }
#define SIM_HOOKS(size)                  \
  SIM_HOOK(read##size, READ, size, true) \
  SIM_HOOK(write##size, WRITE, size, true)
SIM_HOOKS(1)
SIM_HOOKS(2)
SIM_HOOKS(4)
SIM_HOOKS(8)
SIM_HOOKS(16)
SIM_HOOK(read_range, READ, size, false, long size)
SIM_HOOK(write_range, WRITE, size, false, long size)

extern "C" void __tsan_init() {}
extern "C" void __tsan_vptr_update(void*, void*) {}

extern "C" void __ubsan_handle_out_of_bounds(const sim::BoundsDescription* bounds, long index) {
  SIM_CALLED();
  if (bounds->index->info == (5 << 1 | 1)) index = int(index);
  sim::fail("out of bounds: subscript %ld of an array of type %s", index, bounds->array->name);
}
