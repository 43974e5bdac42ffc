// A step of AdamW in one pass over memory, with the clipping and the 16-bit copy. native.AdamFactors has the formulas.

KERNEL adamw(long threads, float *master, const float *grad, float *exp_avg, float *exp_avg_sq, element *copy,
             long count, float grad_factor, float rate1, float rate2, float decay, float step_size, float correction,
             float eps) {
#pragma omp parallel for num_threads(threads_for(threads, count))
    for (long i = 0; i < count; i += LANES) {
        const long left = count - i;
        const floats g = load_floats(grad + i, left) * grad_factor;
        floats mean = load_floats(exp_avg + i, left), square = load_floats(exp_avg_sq + i, left), root;
        mean += (g - mean) * rate1;
        square += (g * g - square) * rate2;
        for (int lane = 0; lane < LANES; lane++) root[lane] = sqrtf(square[lane]);  // The compiler makes it one.
        const floats weight = load_floats(master + i, left) * decay - step_size * mean / (root * correction + eps);
        store_floats(exp_avg + i, left, mean);
        store_floats(exp_avg_sq + i, left, square);
        store_floats(master + i, left, weight);
        if (copy) store(copy + i, left, weight);
    }
}
