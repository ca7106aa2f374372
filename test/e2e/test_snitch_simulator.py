"""The simulator on programs that are encoded here, bit by bit, with no compiler involved."""

from fractions import Fraction

import numpy as np
import pytest

import padc
from padc.runtime.snitch import banks, elf
from padc.runtime.snitch.cluster import Cluster
from padc.runtime.snitch.memory import Memory

L1, CODE, FAR = 0x1000_0000, 0x8000_0000, 0x8000_2000
T0, T1, T2, A0 = 5, 6, 7, 10
RETURN, BARRIER, STREAMS_ON, STREAMS_OFF = 0x00008067, 0x7C202073, 0x7C00E073, 0x7C00F073
WAIT = [0x0820_002B | T0 << 7, 0xFE029EE3]  # 1: dmstati t0, busy; bnez t0, 1b
FENCE = 0x0FF0_000F
# dmstati t1, next; 1: dmstati t0, completed; addi t0, t0, 1; bne t0, t1, 1b
COMPARE_IDS = [0x0810_002B | T1 << 7, 0x0800_002B | T0 << 7, 0x0012_8293, 0xFE62_9CE3]


def r_type(opcode, funct3, funct7, rd, rs1, rs2):
    return opcode | rd << 7 | funct3 << 12 | rs1 << 15 | rs2 << 20 | funct7 << 25


def i_type(opcode, funct3, rd, rs1, immediate):
    return opcode | rd << 7 | funct3 << 12 | rs1 << 15 | (immediate & 0xFFF) << 20


def li(rd, value):
    if -2048 <= value < 2048:
        return [i_type(0x13, 0, rd, 0, value)]
    return [0x37 | rd << 7 | (value + 0x800) & 0xFFFF_F000, i_type(0x13, 0, rd, rd, value)]


def bnez(rs, instructions):
    at = 4 * instructions
    place = (at >> 11 & 1) << 7 | (at >> 1 & 15) << 8 | (at >> 5 & 63) << 25 | (at >> 12 & 1) << 31
    return 0x1063 | rs << 15 | place


def on_core(core, code):
    hart = [i_type(0x73, 2, T0, 0, 0xF14), i_type(0x13, 0, T0, T0, -core)]
    return [*hart, bnez(T0, len(code) + 1), *code]


def load(address):
    return [*li(T1, address), i_type(0x03, 2, T1, T1, 0)]


def store(address):
    return [*li(T1, address), r_type(0x23, 2, 0, 0, T1, 0)]


def fld(address):
    return [*li(T1, address), i_type(0x07, 3, 4, T1, 0)]


def xdma(funct7, first, second=0):
    return [*li(T1, first), *li(T2, second), r_type(0x2B, 0, funct7, 0, T1, T2 * (funct7 != 7))]


def copy(source, target, size, rows=None, strides=None):
    code = [*xdma(0, source), *xdma(1, target)]
    if rows:
        code += [*xdma(6, *strides), *xdma(7, rows)]
    return [*code, *li(T1, size), r_type(0x2B, 0, 2, 0, T1, 2 if rows else 0)]


def stream(number, address, loops, repeats=1, writes=False):
    """`loops` are trips and strides, the innermost first."""
    values, reached = {1: repeats - 1}, 0
    for loop, (trips, stride) in enumerate(loops):
        values |= {2 + loop: trips - 1, 6 + loop: stride - reached}
        reached += stride * (trips - 1)
    values[(28 if writes else 24) + len(loops) - 1] = address
    writes = [[*li(T1, v), i_type(0x2B, 2, 0, T1, r << 5 | number)] for r, v in values.items()]
    return sum(writes, [])


def frep(count, body):
    return [i_type(0x0B, 0, 1, count, len(body) - 1), *body]


def fmv(rd, rs):
    return r_type(0x53, 0, 0x11, rd, rs, rs)


def fmadd(total):
    return r_type(0x43, 7, total << 2 | 1, total, 0, 1)


def run(code, l1=(), far=(), plan=1024):
    memory = Memory([4096, 8192], plan)
    for address, contents in (CODE, np.array([*code, RETURN], np.uint32)), (L1, l1), (FAR, far):
        data = np.frombuffer(np.asarray(contents).tobytes(), np.uint8)
        memory.view(address, data.size)[:] = data
    return memory, Cluster(memory, CODE).run()


def matmul(m, k, n, unroll):
    """The loop nest that the xDSL back end makes of an f64 product, on operands in L1."""
    y, z, sums, zero = L1 + 8 * m * k, L1 + 8 * k * (m + n), range(4, 4 + unroll), 3
    block = [fmv(s, zero) for s in sums] + frep(A0, [fmadd(s) for s in sums])
    block += [*(fmv(2, s) for s in sums), i_type(0x13, 0, T2, T2, -1)]
    return [
        *stream(0, L1, [(k, 8), (n // unroll, 0), (m, 8 * k)], repeats=unroll),
        *stream(1, y, [(unroll, 8), (k, 8 * n), (n // unroll, 8 * unroll), (m, 0)]),
        *stream(2, z, [(m * n, 8)], writes=True),
        *[*li(A0, k - 1), *li(T2, m * n // unroll), r_type(0x53, 0, 0x69, zero, 0, 0)],
        *[STREAMS_ON, *block, bnez(T2, -len(block)), STREAMS_OFF],
    ]


# From results/kernels.all.csv of opencompl/riscv-paper-experiments.
@pytest.mark.parametrize(
    "m, k, n, unroll, rtl",
    [
        (1, 200, 5, 5, 1056),
        (1, 200, 5, 1, 4079),
        (8, 64, 64, 4, 34124),
        (8, 8, 64, 4, 5452),
        (8, 8, 8, 4, 748),
        (1, 12, 64, 4, 988),
        (1, 16, 32, 4, 652),
    ],
)
def test_estimate_is_within_a_tenth_of_rtl(m, k, n, unroll, rtl):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((m, k)), random.standard_normal((k, n))
    operands = np.concatenate([x.ravel(), y.ravel()])
    memory, cycles = run(on_core(0, matmul(m, k, n, unroll)), operands, plan=65536)
    z = memory.view(L1 + operands.nbytes, 8 * m * n).view(np.float64)
    print(f"\n{m}x{k}x{n}, {unroll} sums: RTL {rtl}, estimate {cycles} ({cycles / rtl - 1:+.1%})")
    np.testing.assert_allclose(z.reshape(m, n), x @ y, rtol=1e-12, atol=1e-12)
    assert cycles == pytest.approx(rtl, rel=0.1)


def test_a_repeated_fma_rounds_once_and_runs_past_a_chunk():
    x, y = np.random.default_rng(0).standard_normal((2, 2500))
    memory, _ = run(on_core(3, matmul(1, 2500, 1, 1)), [x, y], plan=65536)
    total = 0.0
    for a, b in zip(x, y):
        total = float(Fraction(a) * Fraction(b) + Fraction(total))
    assert memory.view(L1 + 40000, 8).view(np.float64)[0] == total


def test_packed_fma_has_two_lanes():
    code = [*stream(0, L1, [(2, 8)]), *stream(1, L1 + 16, [(2, 8)]), *li(A0, 1), *li(T1, L1 + 32)]
    code += [STREAMS_ON, *frep(A0, [r_type(0x33, 0, 0x48, 4, 0, 1)]), STREAMS_OFF]
    code += [r_type(0x27, 3, 0, 0, T1, 4)]
    memory, _ = run(on_core(0, code), np.arange(1, 9, dtype=np.float32))
    assert memory.view(L1 + 32, 8).view(np.float32).tolist() == [1 * 5 + 3 * 7, 2 * 6 + 4 * 8]


def test_a_transfer_of_rows():
    far = np.arange(200, dtype=np.uint8)
    memory, _ = run(on_core(8, copy(FAR + 1, L1, 3, rows=4, strides=(50, 3)) + WAIT), far=far)
    assert (memory.view(L1, 12) == far.reshape(4, 50)[:, 1:4].ravel()).all()


def test_the_engine_moves_64_bytes_in_a_cycle_and_the_barrier_waits_for_it():
    def cycles(size):
        code = [*on_core(8, copy(FAR, L1, size) + WAIT), BARRIER, *on_core(2, load(L1))]
        return run(code, plan=8192)[1]

    assert cycles(8192) - cycles(4096) == pytest.approx(64, abs=1)


def test_a_copy_in_may_follow_a_copy_out_that_is_acknowledged():
    code = [*copy(L1, FAR, 64), *WAIT, *COMPARE_IDS, *copy(FAR, L1 + 64, 64), *WAIT]
    memory, _ = run(on_core(8, code), np.arange(8.0))
    assert memory.view(L1 + 64, 64).view(np.float64).tolist() == list(range(8))


def test_a_fence_orders_stores_before_fp_loads_and_the_barrier():
    code = [
        *on_core(1, [*store(L1), *store(L1 + 4), FENCE, *fld(L1)]),
        BARRIER,
        *on_core(2, fld(L1)),
    ]
    assert not run(code)[0].view(L1, 8).any()


def test_streams_lose_time_to_the_engine_unless_they_follow_it_through_the_banks():
    def delay(word_of, copying):
        """Eight cores read one word in a cycle for 1,000 cycles."""
        reads = [bytes(word_of(core, n) % 32 for n in range(320)) for core in range(8)]
        loops = tuple(banks.Loop((banks.Reads(each, 1),), 8, 8) for each in reads)
        return banks.delay(loops, 1000, 1000, bytes(range(4)) * bool(copying), copying)

    assert delay(lambda core, n: 8 * n + core, copying=2000) < 10
    assert delay(lambda core, n: core, copying=0) < 10
    assert delay(lambda core, n: core, copying=2000) == pytest.approx(333, abs=10)
    assert delay(lambda core, n: 0, copying=0) == pytest.approx(7000, rel=0.02)


UNWAITED = "in a buffer whose transfer has not been waited for"
FAULTS = {
    f"core 2 reads 0x10000010, {UNWAITED}": [
        *on_core(8, copy(FAR, L1, 64)),
        BARRIER,
        *on_core(2, load(L1 + 16)),
    ],
    f"core 5 reads 0x10000020, {UNWAITED}": [
        *on_core(8, copy(FAR, L1 + 32, 64)),
        BARRIER,
        *on_core(5, stream(0, L1, [(8, 8)])),
    ],
    f"core 8 writes 0x10000004, {UNWAITED}": on_core(8, copy(L1, FAR, 64) + store(L1 + 4)),
    "core 8 ends, but its transfer to 0x80002000 has not": on_core(8, copy(L1, FAR, 64)),
    "core 1 reads 0x10000000, which core 8 also touches, with no barrier": [
        *on_core(8, copy(FAR, L1, 64) + WAIT),
        *on_core(1, load(L1)),
    ],
    "core 0 writes 0x10000008, which core 4 also touches": [
        *on_core(0, store(L1 + 8)),
        *on_core(4, load(L1 + 8)),
    ],
    "core 3 writes 0x10000400, outside L1's plan of 1024 bytes": on_core(3, store(L1 + 1024)),
    "core 3 reads 0x10000400, outside L1's plan": on_core(3, stream(1, L1 + 1016, [(2, 8)])),
    "core 8 writes 0x10000400, outside L1's plan": on_core(8, copy(FAR, L1 + 1000, 64)),
    "core 1 reads 0x1001dc00, outside L1's plan": on_core(1, load(L1 + 0x1DC00)),  # core 0's stack
    "core 6 reads 0x20000000, outside L1's plan": on_core(6, load(0x2000_0000)),
    "core 8 reads 0x80004000, outside every buffer": on_core(8, copy(FAR + 8190, L1, 8)),
    "core 8 starts a copy in from 0x80002040 before it has seen its copy out": on_core(
        8, [*copy(L1, FAR, 64), *copy(FAR + 64, L1 + 64, 64)]
    ),
    "before it has seen its copy out to 0x80002008 complete, which hangs the engine": on_core(
        8, [*copy(L1, FAR + 8, 8), *WAIT, *copy(FAR + 64, L1 + 64, 64)]
    ),
    f"core 8 reads 0x10000000, {UNWAITED}": on_core(
        8, copy(FAR, L1, 1024) + COMPARE_IDS + load(L1)
    ),
    "core 2 makes an FP load of 0x10000000, which can overtake": on_core(
        2, store(L1 + 4) + fld(L1)
    ),
    "core 4 reaches the barrier at .* with no fence after its store to 0x10000008": [
        *on_core(4, store(L1 + 8)),
        BARRIER,
    ],
    "core 8 starts an empty transfer": on_core(8, copy(FAR, L1, 0)),
    "core 0 streams 0x10000004, which is no multiple of 8": on_core(0, stream(0, L1 + 4, [(2, 8)])),
    "core 0 streams 0x80002000, but a stream reaches only L1": on_core(0, stream(0, FAR, [(1, 8)])),
    r"core 0 reads 1 word\(s\) through ft0, whose stream has 0": on_core(
        0, [STREAMS_ON, fmv(4, 0)]
    ),
    "core 0 has 33 instructions in the FREP": on_core(0, frep(0, [fmv(4, 4)] * 33)),
    "core 0 has an instruction in the FREP": on_core(0, frep(0, li(T1, 1))),
    "core 0 has no instruction 0x0073002b": on_core(0, xdma(0, 0)),
    "core 8 has no instruction 0x7c00e073": on_core(8, [STREAMS_ON]),
    "core 0 has no instruction 0x1a427253": on_core(0, [r_type(0x53, 7, 0x0D, 4, 4, 4)]),  # fdiv.d
    "core 7 waits at the barrier at 0x8000000c, but core 0 has ended": on_core(7, [BARRIER]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_fault(message):
    with pytest.raises(padc.Error, match=message):
        run(FAULTS[message])


def test_bad_arguments():
    with pytest.raises(padc.Error, match="not an rv32 ELF"):
        elf.load(b"\x7fELF\x02\x01" + bytes(60), CODE)
    with pytest.raises(padc.Error, match="131072 bytes does not fit L1"):
        Memory([], 131072)
