// What NVRTC provides, so that the same text builds for the host.
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static

struct Index { unsigned x; };
extern "C" Index threadIdx, blockIdx;
extern "C" void __syncthreads();
extern "C" void poison_shared(char*, unsigned);
extern "C" double shuffle_xor(double, unsigned);
#define __shfl_xor_sync(mask, value, distance) ((decltype(value))shuffle_xor(value, distance))

#define ONE(name) extern "C" float name##f(float); extern "C" double name(double);
#define TWO(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
ONE(exp) ONE(expm1) ONE(exp2) ONE(log) ONE(log1p) ONE(log2) ONE(log10) ONE(sqrt) ONE(cbrt)
ONE(sin) ONE(cos) ONE(tan) ONE(sinh) ONE(cosh) ONE(tanh) ONE(erfc)
ONE(asin) ONE(acos) ONE(atan) ONE(asinh) ONE(acosh) ONE(atanh)
ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(fabs)
TWO(pow) TWO(atan2) TWO(hypot) TWO(fmod) TWO(copysign)
#define sinpif(x) ((float)sin(3.141592653589793 * (x)))
#define cospif(x) ((float)cos(3.141592653589793 * (x)))

#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
