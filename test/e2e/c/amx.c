/* Emulates the AMX instructions that padc uses, on a processor that has none. Loading this library
   installs the handler of the signal that each of them raises there. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { CONFIGURE = 0x49, MOVE = 0x4b, DOT_BF16 = 0x5c, DOT_BYTES = 0x5e };

/* A handler must not allocate, as a thread's first use of any other model of storage would. */
static __thread __attribute__((tls_model("initial-exec"))) struct State *state;
static struct State {
  struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shape;
  uint8_t tile[8][16][64];
} states[64];
static int threads;
long amx_products;

static void require(int holds, const char *what) {
  if (!holds) {
    fprintf(stderr, "emulated AMX: %s\n", what);
    abort();
  }
}

static float widened(const uint8_t *bf16) {
  uint32_t bits = bf16[0] << 16 | (uint32_t)bf16[1] << 24;
  float value;
  memcpy(&value, &bits, sizeof value);
  return bits & 0x7f800000 ? value : 0;
}

static void dot(int opcode, int c, int a, int b) {
  uint8_t *rows = state->shape.rows;
  uint16_t *bytes = state->shape.bytes;
  require(rows[c] == rows[a] && bytes[c] == bytes[b] && bytes[a] == 4 * rows[b], "shapes differ");
  __atomic_add_fetch(&amx_products, 1, __ATOMIC_RELAXED);
  for (int m = 0; m < rows[c]; m++)
    for (int k = 0; k < rows[b]; k++)
      for (int n = 0; n < bytes[c] / 4; n++) {
        uint8_t *x = state->tile[a][m] + 4 * k, *w = state->tile[b][k] + 4 * n;
        void *total = state->tile[c][m] + 4 * n;
        if (opcode == DOT_BF16)
          *(float *)total += widened(x) * widened(w) + widened(x + 2) * widened(w + 2);
        else
          for (int i = 0; i < 4; i++) *(uint32_t *)total += x[i] * (int8_t)w[i];
      }
}

/* Each instruction is a VEX prefix of three bytes, an opcode, ModRM, and an address if it has one. */
static void emulate(int number, siginfo_t *information, void *context) {
  static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  require(code[0] == 0xc4 && (code[1] & 31) == 2, "an illegal instruction");
  int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3];
  int mode = code[4] >> 6, first = code[4] >> 3 & 7, second = code[4] & 7;
  uint8_t *address = 0;
  int64_t pitch = 0;
  if (mode != 3) {
    int base = second;
    if (second == 4) {
      int scaled = *next++, index = (scaled >> 3 & 7) | (~code[1] >> 3 & 8);
      pitch = index == 4 ? 0 : registers[names[index]] << (scaled >> 6);
      base = scaled & 7;
    }
    require(mode || base != 5, "an address with no base");
    address = (uint8_t *)registers[names[base | (~code[1] >> 2 & 8)]];
    address += mode == 1 ? *(int8_t *)next : mode == 2 ? *(int32_t *)next : 0;
    next += mode == 2 ? 4 : mode;
  }
  registers[REG_RIP] = (greg_t)next;
  if (!state) state = &states[__atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED) % 64];
  if (opcode == CONFIGURE && prefix == NO_PREFIX) {
    memset(state, 0, sizeof *state);
    if (address) memcpy(&state->shape, address + pitch, sizeof state->shape);
    for (int n = 0; n < 8; n++)
      require(state->shape.rows[n] <= 16 && state->shape.bytes[n] <= 64, "a register is too large");
    return;
  }
  require(state->shape.palette == 1, "the registers have no shapes");
  if (opcode == CONFIGURE && prefix == PREFIX_F2) {
    memset(state->tile[first], 0, sizeof state->tile[first]);
  } else if (opcode == MOVE) {
    for (int n = 0; n < state->shape.rows[first]; n++) {
      uint8_t *row = state->tile[first][n], *memory = address + n * pitch;
      int stores = prefix == PREFIX_F3;
      memcpy(stores ? memory : row, stores ? row : memory, state->shape.bytes[first]);
    }
  } else {
    require(opcode == DOT_BF16 ? prefix == PREFIX_F3 : opcode == DOT_BYTES && prefix == PREFIX_66,
            "an unknown instruction");
    dot(opcode, first, second, third);
  }
}

__attribute__((constructor)) void amx_install(void) {
  struct sigaction action = {.sa_sigaction = emulate, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, 0);
}
