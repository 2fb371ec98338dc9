// Stands in, on an OpenCL CPU runtime, for the built-ins that only Intel's GPUs have.
//
// It is written from the extensions' specifications, not from the planner's tables, so that it
// checks them. Intel's compiler checks none of a 2D message's rules; here the first one broken is
// kept in `broken_rule`, which the launcher reads through `take_broken_rule`.

#define OVERLOADED __attribute__((overloadable))
#define OUT_OF_LINE __attribute__((noinline))

// launcher.py words these, in this order.
enum { KEPT, LANES, BASE, WIDTH_RANGE, WIDTH_MULTIPLE, HEIGHT, PITCH_RANGE, PITCH_MULTIPLE, COLUMN };

global volatile int broken_rule = KEPT;

kernel void take_broken_rule(global int* rule) {
  *rule = broken_rule;
  broken_rule = KEPT;
}

// cl_intel_subgroup_2d_block_io

enum { PLAIN, PACKED, TRANSPOSED };

typedef struct {
  global uchar* base;
  int width, height, pitch, x, y;
} Surface;

static bool keeps_rules(Surface s, int bytes) {
  const int most = 1 << 24;
  int rule = get_sub_group_size() != 16            ? LANES
             : (ulong)s.base % 64                  ? BASE
             : s.width < 64 || s.width > most      ? WIDTH_RANGE
             : s.width % 4                         ? WIDTH_MULTIPLE
             : s.height < 1 || s.height > most     ? HEIGHT
             : s.pitch < s.width || s.pitch >= most ? PITCH_RANGE
             : s.pitch % 16                        ? PITCH_MULTIPLE
             : s.x * bytes % 4                     ? COLUMN
                                                   : KEPT;
  if (rule != KEPT) atomic_cmpxchg(&broken_rule, KEPT, rule);
  return rule == KEPT;
}

// The column and row, in its block, of this lane's element number `i`.
static int2 place_of(int i, int arrangement, int rows, int columns) {
  int lane = get_sub_group_local_id();
  if (arrangement == TRANSPOSED) return (int2)(i / (rows / 16), lane * (rows / 16) + i % (rows / 16));
  if (columns == 8) return (int2)(lane % 8, lane / 8 + 2 * i);
  if (columns == 32) return (int2)(2 * lane + i % 2, i / 2);
  // Packed rows lie lowest first, so in memory order they are the plain arrangement.
  return (int2)(lane, i);
}

static OUT_OF_LINE void move_2d(Surface s, private uchar* data, bool writes, int arrangement,
                                int bytes, int rows, int columns, int count) {
  bool legal = keeps_rules(s, bytes);
  int each = (rows * columns + 15) / 16;
  for (int i = 0; i < count * each; i++) {
    int2 place = place_of(i % each, arrangement, rows, columns);
    long column = (long)(s.x + i / each * columns + place.x) * bytes, row = s.y + place.y;
    bool inside = legal && place.y < rows && column >= 0 && column < s.width && row >= 0 &&
                  row < s.height;
    for (int byte = 0; byte < bytes; byte++) {
      long at = row * s.pitch + column + byte;
      if (!writes) data[i * bytes + byte] = inside ? s.base[at] : 0;
      if (writes && inside) s.base[at] = data[i * bytes + byte];
    }
  }
}

#define SURFACE_PARAMETERS global void* base, int width, int height, int pitch, int2 xy
#define SURFACE ((Surface){base, width, height, pitch, xy.x, xy.y})
#define NAME_2D(op, bits, rows, columns, count) \
  intel_sub_group_2d_block_##op##_##bits##b_##rows##r##columns##x##count##c
#define MOVE_2D(rows, op, writes, arrangement, bits, columns, count, T)                        \
  static OVERLOADED void NAME_2D(op, bits, rows, columns, count)(SURFACE_PARAMETERS,           \
                                                                 private T* data) {            \
    move_2d(SURFACE, (private uchar*)data, writes, arrangement, bits / 8, rows, columns, count); \
  }
#define READ(rows, bits, columns, count, T)                                                 \
  MOVE_2D(rows, read, false, PLAIN, bits, columns, count, T)                                \
  static OVERLOADED void NAME_2D(prefetch, bits, rows, columns, count)(SURFACE_PARAMETERS) { \
    keeps_rules(SURFACE, bits / 8);                                                         \
  }
#define ROWS_1_TO_4(F, ...) F(1, __VA_ARGS__) F(2, __VA_ARGS__) F(4, __VA_ARGS__)
#define ROWS_1_TO_8(F, ...) ROWS_1_TO_4(F, __VA_ARGS__) F(8, __VA_ARGS__)
#define ROWS_16_TO_32(F, ...) F(16, __VA_ARGS__) F(32, __VA_ARGS__)
#define ROWS_8_TO_32(F, ...) F(8, __VA_ARGS__) ROWS_16_TO_32(F, __VA_ARGS__)
#define ROWS_1_TO_32(F, ...) ROWS_1_TO_4(F, __VA_ARGS__) ROWS_8_TO_32(F, __VA_ARGS__)

ROWS_1_TO_32(READ, 8, 32, 1, ushort)
ROWS_1_TO_32(READ, 8, 32, 2, ushort)
ROWS_8_TO_32(READ, 8, 16, 4, uchar)
ROWS_1_TO_32(READ, 16, 16, 1, ushort)
ROWS_1_TO_32(READ, 16, 16, 2, ushort)
ROWS_1_TO_32(READ, 32, 8, 1, uint)
ROWS_1_TO_32(READ, 32, 8, 2, uint)
ROWS_1_TO_32(READ, 32, 16, 1, uint)
MOVE_2D(32, read_transform, false, PACKED, 8, 16, 1, uint)
MOVE_2D(32, read_transform, false, PACKED, 8, 16, 2, uint)
MOVE_2D(32, read_transform, false, PACKED, 8, 16, 4, uint)
ROWS_16_TO_32(MOVE_2D, read_transform, false, PACKED, 16, 16, 1, uint)
ROWS_16_TO_32(MOVE_2D, read_transform, false, PACKED, 16, 16, 2, uint)
ROWS_16_TO_32(MOVE_2D, read_transpose, false, TRANSPOSED, 32, 8, 1, uint)
ROWS_1_TO_8(MOVE_2D, write, true, PLAIN, 8, 16, 1, uchar)
ROWS_1_TO_8(MOVE_2D, write, true, PLAIN, 8, 32, 1, ushort)
ROWS_1_TO_8(MOVE_2D, write, true, PLAIN, 16, 16, 1, ushort)
ROWS_1_TO_8(MOVE_2D, write, true, PLAIN, 32, 16, 1, uint)

// cl_intel_subgroup_matrix_multiply_accumulate, with 8 rows. Lane l holds column l of b and of
// the sums, and the l-th share of each row of a.

static float widen_bf16(ushort x) { return as_float((uint)x << 16); }
static float widen_f16(ushort x) { return vload_half(0, (private half*)&x); }
static int widen_i8(char x) { return x; }
static float widen_tf32(float x) { return as_float(as_uint(x) & 0xffffe000); }

#define DPAS(type, depth, Element, Sum, Row, lanes)                                       \
  static OVERLOADED OUT_OF_LINE Sum##8 intel_sub_group_##type##_##type##_matrix_mad_k##depth( \
      Row##8 a, int8 b, Sum##8 sums) {                                                    \
    union { Row##8 all; Row rows[8]; } left = {a};                                        \
    union { int8 all; Element at[depth]; } right = {b};                                   \
    union { Sum##8 all; Sum rows[8]; } total = {sums};                                    \
    for (int i = 0; i < 8 * lanes; i++) {                                                 \
      int row = i / lanes, lane = i % lanes, each = depth / lanes;                        \
      union { int all; Element at[2 * depth / 16]; } share = {                            \
          intel_sub_group_shuffle((int)left.rows[row], lane)};                            \
      for (int k = 0; k < each; k++)                                                      \
        total.rows[row] += widen_##type(share.at[k]) * widen_##type(right.at[lane * each + k]); \
    }                                                                                     \
    return total.all;                                                                     \
  }

DPAS(bf16, 16, ushort, float, short, 16)
DPAS(f16, 16, ushort, float, short, 16)
DPAS(i8, 32, char, int, short, 16)
DPAS(bf16, 16, ushort, float, int, 8)
DPAS(f16, 16, ushort, float, int, 8)
DPAS(i8, 32, char, int, int, 8)

// Lanes 0 to 7 hold the even rows of a, and lanes 8 to 15 the odd ones.
static OVERLOADED OUT_OF_LINE float8 intel_sub_group_tf32_tf32_matrix_mad_k8(float4 a, float8 b,
                                                                             float8 sums) {
  union { float4 all; float at[4]; } left = {a};
  union { float8 all; float at[8]; } right = {b}, total = {sums};
  for (int i = 0; i < 64; i++) {
    float share = intel_sub_group_shuffle(left.at[i / 16], i % 16);
    total.at[i / 8] += widen_tf32(share) * widen_tf32(right.at[i % 8]);
  }
  return total.all;
}
