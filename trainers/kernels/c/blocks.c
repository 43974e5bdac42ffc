// The passes between a layer's products: the norm, the gated activation and the rotation, forward and backward.

static float norm_scale(const element *row, long width, float eps) {
    floats squares = {0};
    for (long i = 0; i < width; i += LANES) {
        floats x = load(row + i, width - i);
        squares += x * x;
    }
    return 1 / sqrtf(sum_lanes(squares) / width + eps);
}

KERNEL norm_forward(long threads, element *output, const element *hidden, const element *weight, long rows, long width,
                    float eps) {
#pragma omp parallel for num_threads(threads_for(threads, rows * width))
    for (long at = 0; at < rows * width; at += width) {
        const float scale = norm_scale(hidden + at, width, eps);
        for (long i = 0; i < width; i += LANES) {
            const long left = width - i;
            store(output + at + i, left, load(hidden + at + i, left) * scale * load(weight + i, left));
        }
    }
}

// Each of `parts` stretches of rows adds its share of the weight's gradient to its own row of `weight_grads`.
KERNEL norm_backward(long threads, element *hidden_grad, float *weight_grads, const element *grad,
                     const element *hidden, const element *weight, long rows, long width, long parts, float eps) {
#pragma omp parallel for num_threads(threads_for(threads, rows * width))
    for (long part = 0; part < parts; part++) {
        float *sums = weight_grads + part * width;
        for (long row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            const element *x = hidden + row * width, *g = grad + row * width;
            const float scale = norm_scale(x, width, eps);
            floats along = {0};
            for (long i = 0; i < width; i += LANES) {
                const long left = width - i;
                floats product = load(g + i, left) * load(x + i, left) * scale;
                store_floats(sums + i, left, load_floats(sums + i, left) + product);
                along += product * load(weight + i, left);
            }
            // The output does not change along the input itself, so that component is taken out.
            const float shift = sum_lanes(along) / width * scale;
            for (long i = 0; i < width; i += LANES) {
                const long left = width - i;
                floats scaled = load(g + i, left) * load(weight + i, left);
                store(hidden_grad + row * width + i, left, (scaled - load(x + i, left) * shift) * scale);
            }
        }
    }
}

INLINE floats sigmoid(floats x) { return where(x < -60.0f, splat(0), 1.0f / (1.0f + exponential(-x))); }

KERNEL gate_forward(long threads, element *output, const element *gate, const element *up, long count) {
#pragma omp parallel for num_threads(threads_for(threads, count))
    for (long i = 0; i < count; i += LANES) {
        const long left = count - i;
        floats x = load(gate + i, left);
        store(output + i, left, x * sigmoid(x) * load(up + i, left));
    }
}

KERNEL gate_backward(long threads, element *gate_grad, element *up_grad, const element *grad, const element *gate,
                     const element *up, long count) {
#pragma omp parallel for num_threads(threads_for(threads, count))
    for (long i = 0; i < count; i += LANES) {
        const long left = count - i;
        floats x = load(gate + i, left), open = sigmoid(x), passed = load(grad + i, left) * open;
        store(gate_grad + i, left, passed * load(up + i, left) * (1.0f + x * (1.0f - open)));
        store(up_grad + i, left, passed * x);
    }
}

KERNEL rotation(long threads, element *output, const element *states, const element *cos, const element *sin,
                long tokens, long heads, long width, long is_backward) {
    const long half = width / 2;
#pragma omp parallel for num_threads(threads_for(threads, tokens * heads * width))
    for (long token = 0; token < tokens; token++) {
        for (long i = 0; i < half; i += LANES) {
            const long left = half - i, angle = token * width + i;
            floats low_cos = load(cos + angle, left), high_cos = load(cos + angle + half, left);
            floats low_sin = load(sin + angle, left), high_sin = load(sin + angle + half, left);
            floats into_low = is_backward ? high_sin : -low_sin, into_high = is_backward ? -low_sin : high_sin;
            for (long head = 0; head < heads; head++) {
                const long at = (token * heads + head) * width + i;
                floats low = load(states + at, left), high = load(states + at + half, left);
                store(output + at, left, low * low_cos + high * into_low);
                store(output + at + half, left, high * high_cos + low * into_high);
            }
        }
    }
}
