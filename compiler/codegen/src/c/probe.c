// Run when the library is loaded. It gives 0 unless the compiler has changed what arithmetic means, as fast-math does.
// The operands are 0.75, NaN, -0, 1 + 2^-12 and 3, which it cannot know.
int stoker_probe(const float *x) {
    union { float real; unsigned bits; } zero = {x[2] + 0.0f};
    return ((x[0] + 12582912.0f) - 12582912.0f != 1.0f)
        | (x[1] == x[1]) << 1
        | (zero.bits != 0) << 2
        | (x[3] * x[3] - 1.0f != 0x1p-11f) << 3
        | ((double)x[4] * 0.1 != 0x1.3333333333334p-2) << 4
        | (x[4] * 3.0f / 10.0f != 0.9f) << 5;
}
