// Makes a model's input from pictures or from sound. After a change, run scripts/compile-kernels.

typedef long long Whole;
typedef unsigned char Byte;

// 8-bit pictures get the very values that tasks/steps/images.py gives. fitting.py fills these.
struct Picture {
    Whole address, bytes, place;  // From pinned memory, so many bytes are fetched to this place.
    Whole height, width, pitch;   // As it is stored.
    Whole swaps, flips_rows, flips_columns;
    Whole blue, red, chroma_pitch, chroma_step;  // With a step, it is YUV 4:2:0.
    Whole black, gain, red_v, green_u, green_v, blue_u;
    Whole rows, row_taps, columns, column_taps;  // Its tables: a first pixel, and then weights.
};

struct Batch {
    Whole target, height, width, channels, channels_last, value_bytes;
    Whole levels;  // The table of each channel's 256 values.
    Whole as_opencv, order[4], padding[4];
    Picture pictures[1];
};

struct alignas(16) Block { Whole halves[2]; };

__device__ int level(int value) { return value < 0 ? 0 : value > 255 ? 255 : value; }

// Beyond the picture's end, its last pixel repeats.
__device__ int within(int place, int size, bool flips) {
    place = place < size ? place : size - 1;
    return flips ? size - 1 - place : place;
}

__device__ void pixel(const Picture& p, const Byte* data, int channels, int y, int x, int* colour) {
    y = within(y, p.swaps ? p.width : p.height, p.flips_rows);
    x = within(x, p.swaps ? p.height : p.width, p.flips_columns);
    const Whole row = p.swaps ? x : y, column = p.swaps ? y : x;
    if (p.chroma_step) {
        const Byte* chroma = data + row / 2 * p.chroma_pitch + column / 2 * p.chroma_step;
        const int u = chroma[p.blue] * 8 - 1024, v = chroma[p.red] * 8 - 1024;
        const int grey = (data[row * p.pitch + column] - (int)p.black) * 8 * (int)p.gain >> 16;
        colour[0] = level(grey + (v * (int)p.red_v >> 16));
        colour[1] = level(grey + (u * (int)p.green_u >> 16) + (v * (int)p.green_v >> 16));
        colour[2] = level(grey + (u * (int)p.blue_u >> 16));
        return;
    }
    for (int c = 0; c < 4; ++c)
        if (c < channels) colour[c] = data[row * p.pitch + column * channels + c];
}

// One launch fetches all pictures, where a copy for each would cost more than its bytes.
extern "C" __global__ void fetch(Byte* spare) {
    const Picture& p = ((const Batch*)spare)->pictures[blockIdx.y];
    for (Whole at = blockIdx.x * blockDim.x + threadIdx.x; at * 16 < p.bytes; at += gridDim.x * blockDim.x)
        ((Block*)(spare + p.place))[at] = ((const Block*)p.address)[at];
}

// A thread makes one pixel of the input: it filters each row that it needs, and then those.
extern "C" __global__ void fit(Byte* spare) {
    const Batch& batch = *(const Batch*)spare;
    const Picture p = batch.pictures[blockIdx.y];
    const int at = blockIdx.x * blockDim.x + threadIdx.x, width = batch.width;
    const int area = batch.height * width, channels = batch.channels, as_opencv = batch.as_opencv;
    if (at >= area) return;
    const Byte* data = p.bytes ? spare + p.place : (const Byte*)p.address;
    const int* down = (const int*)(spare + p.rows) + at / width * (p.row_taps + 1);
    const int* across = (const int*)(spare + p.columns) + at % width * (p.column_taps + 1);
    const bool is_inside = down[0] >= 0 && across[0] >= 0;
    int sums[4] = {}, colour[4] = {};
    for (int i = 0; is_inside && i < p.row_taps; ++i) {
        const int weight = down[i + 1];
        int line[4] = {};
        for (int j = 0; weight && j < p.column_taps; ++j) {
            if (!across[j + 1]) continue;
            pixel(p, data, channels, down[0] + i, across[0] + j, colour);
            for (int c = 0; c < 4; ++c) line[c] += colour[c] * across[j + 1];
        }
        for (int c = 0; c < 4; ++c)
            sums[c] += as_opencv ? (line[c] >> 4) * weight >> 16 : level((line[c] + (1 << 21)) >> 22) * weight;
    }
    for (int c = 0; c < 4; ++c) {
        if (c >= channels) break;
        const int found = !is_inside ? batch.padding[c] : as_opencv ? (sums[c] + 2) >> 2 : level((sums[c] + (1 << 21)) >> 22);
        const Whole channel = batch.order[c], from = channel * 256 + found;
        const Whole to = (Whole)blockIdx.y * area * channels
            + (batch.channels_last ? (Whole)at * channels + channel : channel * area + at);
        const Byte* levels = spare + batch.levels;
        if (batch.value_bytes == 1) ((Byte*)batch.target)[to] = levels[from];
        else if (batch.value_bytes == 2) ((short*)batch.target)[to] = ((const short*)levels)[from];
        else if (batch.value_bytes == 4) ((int*)batch.target)[to] = ((const int*)levels)[from];
        else ((Whole*)batch.target)[to] = ((const Whole*)levels)[from];
    }
}

// A window's log-mel spectrogram, as tasks/generating/spectrogram.py gives it. clips.py fills this.
struct Clip {
    Whole target, first, frames, fft, hop, bands;
    Whole taper, turns, filters, sound, powers, sums;  // Where these lie behind the structure.
    int loudest;                                       // The bits of the largest sum.
};

const int AT_ONCE = 8;

// A thread gives one frequency's power in several frames, which share the waves that it reads.
extern "C" __global__ void powers(Byte* spare) {
    const Clip& clip = *(const Clip*)spare;
    const int fft = clip.fft, hop = clip.hop, frames = clip.frames, bins = fft / 2 + 1;
    const int at = blockIdx.x * blockDim.x + threadIdx.x, bin = at % bins, first = at / bins * AT_ONCE;
    if (first >= frames) return;
    const float *taper = (const float*)(spare + clip.taper), *turns = (const float*)(spare + clip.turns);
    const float* sound = (const float*)(spare + clip.sound) + first * hop;
    float real[AT_ONCE] = {}, imaginary[AT_ONCE] = {};
    for (int n = 0, turn = 0; n < fft; ++n, turn += turn + bin < fft ? bin : bin - fft) {
        const float cosine = taper[n] * turns[2 * turn], sine = taper[n] * turns[2 * turn + 1];
        for (int i = 0; i < AT_ONCE; ++i)
            real[i] += sound[i * hop + n] * cosine, imaginary[i] += sound[i * hop + n] * sine;
    }
    float* result = (float*)(spare + clip.powers) + bin * frames + first;
    for (int i = 0; i < AT_ONCE; ++i)
        if (first + i < frames) result[i] = real[i] * real[i] + imaginary[i] * imaginary[i];
}

extern "C" __global__ void bands(Byte* spare) {
    Clip& clip = *(Clip*)spare;
    const int at = blockIdx.x * blockDim.x + threadIdx.x, frames = clip.frames, bins = clip.fft / 2 + 1;
    if (at >= clip.bands * frames) return;
    const float* filter = (const float*)(spare + clip.filters) + at / frames * bins;
    const float* power = (const float*)(spare + clip.powers) + at % frames;
    float sum = 0;
    for (int bin = 0; bin < bins; ++bin)
        if (filter[bin]) sum += filter[bin] * power[bin * frames];
    ((float*)(spare + clip.sums))[at] = sum = fmaxf(sum, 1e-10f);
    if (__float_as_int(sum) > clip.loudest) atomicMax(&clip.loudest, __float_as_int(sum));
}

extern "C" __global__ void levels(Byte* spare) {
    const Clip& clip = *(const Clip*)spare;
    const int at = blockIdx.x * blockDim.x + threadIdx.x, frames = clip.frames;
    if (at >= clip.bands * frames) return;
    const float *sums = (const float*)(spare + clip.sums), floor = __int_as_float(clip.loudest) * 1e-8f;
    const bool is_heard = at % frames + clip.first < frames;
    ((float*)clip.target)[at] = is_heard ? (log10f(fmaxf(sums[at + clip.first], floor)) + 4) / 4 : 0;
}
