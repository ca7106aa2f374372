"""Whatever stands around a contraction, fusing it leaves the result as it was."""

import numpy as np
import pytest
from programs import TARGETS, Program


def factors(program, count):
    """A random shape of `count` cells."""
    shape = [1] * program.random.integers(1, 5)
    for prime in (2, 3, 5, 7, 11, 13):
        while count % prime == 0:
            shape[program.random.integers(len(shape))] *= prime
            count //= prime
    return [*shape[:-1], shape[-1] * count]


def disguised(program, shape, make):
    """A tensor of `shape` that is a random view of what `make` gives."""
    random, shape = program.random, list(shape)
    match random.integers(7):
        case 0 | 1:
            order = random.permutation(len(shape))
            source = disguised(program, [shape[n] for n in np.argsort(order)], make)
            return program.transpose(source, order)
        case 2:
            source = disguised(program, factors(program, np.prod(shape)), make)
            return program.reshape(source, shape)
        case 3 if len(shape) > 1:
            axis = random.integers(len(shape))
            source = disguised(program, shape[:axis] + shape[axis + 1 :], make)
            return program.broadcast(source, shape, [axis])
    return make(shape)


def padded_somehow(program, shape):
    """A tensor of `shape` with up to a few pads and crops among its views."""
    random = program.random
    if random.integers(3) == 0:
        return program.input(shape)
    mode = random.choice(["zero", "zero", "two", "reflect", "replicate", "circular"])
    least = -1 if mode in ("zero", "two") else 0
    low, high = (
        [int(random.integers(least, 2)) * (size > 3) * int(random.integers(2)) for size in shape]
        for _ in range(2)
    )
    inner = [size - a - b for size, a, b in zip(shape, low, high)]
    source = disguised(program, inner, lambda shape: padded_somehow(program, shape))
    if least:
        return program.pad(source, low, high, 2 * (mode == "two"))
    return program.fold(source, low, high, str(mode))


def random_case(program):
    """A convolution, a product or a pad, and a small graph of views and sums after it."""
    random = program.random
    filters = program.weights if random.integers(2) else program.input

    def image(*shape):
        return disguised(program, shape, lambda shape: padded_somehow(program, shape))

    n, c, k = (int(random.choice(sizes)) for sizes in ([1, 2], [1, 3, 4], [1, 6, 20]))
    if (kind := random.integers(4)) == 0:
        y = program.matmul(image(6 * n, 5 * c), disguised(program, (5 * c, k), filters))
    elif kind == 1:
        y = program.pad(image(n, 4, k), [0, 1, 1], [1, 0, 2], 1)
    else:
        w = disguised(program, (random.integers(1, 4), 2, c, k), filters)
        y = program.conv2d(image(n, 6, 7, c), w, random.integers(1, 3, 2).tolist())
    values = [y]
    for _ in range(random.integers(7)):
        y = values[-1]
        match random.integers(5):
            case 0:
                y = program.transpose(y, random.permutation(len(y.shape)))
            case 1:
                y = program.reshape(y, factors(program, y.cells.size))
            case 2:  # An earlier value, which may meet this one in another order.
                earlier = program.reshape(values[random.integers(len(values))], y.shape)
                y = program.combine("sub", earlier, y)
            case _:
                side = disguised(program, y.shape, filters)
                y = program.combine(str(random.choice(["add", "sub", "maximum"])), y, side)
        values.append(y)
    return values


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]
)
def test_random_graphs(seed, target, tmp_path):
    program = Program(seed)
    for case in range(15):
        first, *_, last = random_case(program) * 2
        program.expect(case, last)
        if case % 5 == 0 and first is not last:
            program.expect((case, "first"), first)
    assert (
        len([kind for kind in program.check(program.write(tmp_path), target) if kind != "iree"])
        >= 15
    )


@pytest.mark.parametrize("target", TARGETS)
def test_graphs_that_are_one_kernel(target, tmp_path):
    program = Program()

    def product(m=6, n=10):
        return program.matmul(program.input((m, 7)), program.weights((7, n)))

    y = product()
    gate = program.combine("maximum", y, program.input((10,)))
    program.expect("diamond", program.combine("mul", y, gate))

    y = program.transpose(program.reshape(product(), (2, 3, 5, 2)), (2, 0, 3, 1))
    program.expect("split", program.reshape(program.transpose(y, (1, 3, 0, 2)), (60,)))

    y = program.combine("add", program.transpose(product(), (1, 0)), program.input((10, 6)))
    program.expect("transposed", y)

    y = product()
    for _ in range(40):  # There are 2 ** 40 paths back to the sums.
        y = program.combine("maximum", y, y)
    program.expect("many paths", y)

    y, mask = product(), program.input((6, 10), "i1")
    body = "%n = arith.negf %a : f32\n%y = arith.select %b, %a, %n : f32"
    program.expect("mask", program.map(body, np.where(mask.cells, y.wide, -y.wide), "f32", y, mask))

    y, bound = product(), program.input(())
    body = "%y = arith.cmpf ogt, %a, %b : f32"
    program.expect("bool", program.map(body, y.wide > bound.wide, "i1", y, bound))

    assert program.check(program.write(tmp_path), target) == ["matmul"] * len(program.results)


def test_a_divisor_past_the_end_of_a_tensor_does_not_trap(tmp_path):
    program = Program()
    y = program.matmul(program.input((5, 7), "i32"), program.input((7, 19), "i32"))
    divisor = program.given(np.full(y.shape, 2), "i32")
    cells = np.trunc(y.wide / 2)
    program.expect(
        "quotient", program.map("%y = arith.divsi %a, %b : i32", cells, "i32", y, divisor)
    )
    assert program.check(program.write(tmp_path)) == ["matmul", "iree"]


def test_a_square_result_that_meets_its_own_transpose(tmp_path):
    program = Program()
    y = program.matmul(program.input((9, 4)), program.input((4, 9)))
    program.expect("skew", program.combine("sub", y, program.transpose(y, (1, 0))))
    assert program.check(program.write(tmp_path)) == ["matmul", "iree"]
