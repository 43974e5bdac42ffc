"""Rounding of sizes. Triton has the same two functions, but they are slow when the host calls them."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
