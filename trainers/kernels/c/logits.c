// The passes over rows of logits: the softmax's statistics and gradient, and drawing tokens.

typedef struct {
    float scale, softcap, temperature;  // A soft cap of 0 is none.
} Rule;

INLINE floats load_logits(const element *raw, long count, Rule rule) {
    floats logits = capped(load(raw, count) * rule.scale, rule.softcap) * (1 / rule.temperature);
    return count >= LANES ? logits : where(first_lanes(count), logits, splat(-INFINITY));
}

INLINE float top_logit(const element *raw, long width, Rule rule) {
    floats top = splat(-1e30f);
    for (long i = 0; i < width; i += LANES) top = maximum(top, load_logits(raw + i, width - i, rule));
    return max_lanes(top);
}

// `statistics` is [2, rows]: each row's log-sum-exp and entropy.
KERNEL softmax_statistics(long threads, float *statistics, const element *raw, long rows, long width, float scale,
                          float softcap, float temperature) {
    const Rule rule = {scale, softcap, temperature};
#pragma omp parallel for num_threads(threads_for(threads, rows * width))
    for (long row = 0; row < rows; row++) {
        const element *own = raw + row * width;
        const float top = top_logit(own, width, rule);
        double mass = 0, moment = 0;
        for (long start = 0; start < width; start += BUCKET) {  // One long sum in fp32 would lose its small terms.
            floats masses = {0}, moments = {0};
            for (long i = start; i < MIN(start + BUCKET, width); i += LANES) {
                const floats below = load_logits(own + i, width - i, rule) - top, weight = exponential(below);
                masses += weight;
                moments += weight * maximum(splat(-100.0f), below);  // An impossible token must not give 0 * inf.
            }
            mass += sum_lanes(masses);
            moment += sum_lanes(moments);
        }
        statistics[row] = top + log(mass);
        statistics[rows + row] = log(mass) - moment / mass;
    }
}

// `terms` is [3, rows], as the portable backend describes it.
KERNEL softmax_gradient(long threads, element *raw, const float *terms, long rows, long width, float scale,
                        float softcap, float temperature) {
    const Rule rule = {scale, softcap, temperature};
#pragma omp parallel for num_threads(threads_for(threads, rows * width))
    for (long row = 0; row < rows; row++) {
        element *own = raw + row * width;
        const float total = terms[row], constant = terms[rows + row], slope = terms[2 * rows + row];
        for (long i = 0; i < width; i += LANES) {
            const floats logits = load_logits(own + i, width - i, rule), log_probs = logits - total;
            floats grad = exponential(log_probs) * (constant + slope * maximum(splat(-100.0f), log_probs));
            if (softcap) grad *= 1.0f - logits * logits * (temperature * temperature / (softcap * softcap));
            store(own + i, width - i, grad * (scale / temperature));
        }
    }
}

#if !defined(BF16) && !defined(FP16)  // Tokens are drawn from fp32 logits.

// Return the first index at which the running sum of `weights` passes `uniform` times their total.
static long invert(const float *weights, long count, float uniform) {
    double total = 0, sum = 0;
    for (long i = 0; i < count; i++) total += weights[i];
    for (long i = 0; i < count; i++) {
        sum += weights[i];
        if (sum > uniform * total) return i;
    }
    return 0;  // The weights are NaN, and so will the log-prob be.
}

// Write the weights of a bucket's tokens, 0 below the floor. Returns the bucket's mass without any floor.
INLINE float weigh_bucket(float *weights, const float *logits, long count, Rule rule, float top, float floor) {
    floats mass = {0};
    for (long i = 0; i < BUCKET; i += LANES) {
        floats weight = {0};
        if (i < count) {
            weight = exponential(load_logits(logits + i, count - i, rule) - top);
            mass += weight;
            weight = where(load_floats(logits + i, count - i) >= floor, weight, splat(0));
        }
        AT(weights, i) = weight;
    }
    return sum_lanes(mass);
}

// Each of `samples` draws from its row of `logits`, which `owners` names. A temperature of 0 takes the likeliest token.
KERNEL draw(long threads, int64_t *tokens, float *log_probs, const float *logits, const int64_t *owners,
            const float *uniforms, const float *floors, long samples, long rows, long width, float temperature) {
    const Rule rule = {1, 0, temperature ? temperature : 1};
    const long bucket_count = CEIL_DIV(width, BUCKET);
#pragma omp parallel for num_threads(threads_for(threads, rows * width))
    for (long row = 0; row < rows; row++) {
        const float *own = logits + row * width;
        const float top = top_logit(own, width, rule), floor = floors ? floors[row] : -INFINITY;
        float buckets[bucket_count], weights[BUCKET] ALIGNED;
        double mass = 0;
        for (long bucket = 0; bucket < bucket_count; bucket++) {
            mass += weigh_bucket(weights, own + bucket * BUCKET, width - bucket * BUCKET, rule, top, floor);
            floats kept = {0};
            for (long i = 0; i < BUCKET; i += LANES) kept += AT(weights, i);
            buckets[bucket] = sum_lanes(kept);
        }
        for (long sample = 0; sample < samples; sample++) {
            if (owners[sample] != row) continue;
            long token = 0;
            if (temperature) {
                const long start = BUCKET * invert(buckets, bucket_count, uniforms[2 * sample]);
                weigh_bucket(weights, own + start, width - start, rule, top, floor);
                token = start + invert(weights, BUCKET, uniforms[2 * sample + 1]);
            } else {
                while (token < width - 1 && own[token] != top) token++;
            }
            tokens[sample] = token;
            log_probs[sample] = (double)own[token] * (1 / rule.temperature) - top - log(mass);
        }
    }
}

#endif
