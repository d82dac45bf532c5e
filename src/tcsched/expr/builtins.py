"""The math functions that a `Call` can name."""

_BY_ARITY = {
    1: "acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf "
    "erfc erfcinv erfcx erfinv exp exp10 exp2 expm1 fabs floor j0 j1 lgamma log log10 log1p log2 "
    "logb normcdf normcdfinv rcbrt round rsqrt sin sinh sinpi sqrt tan tanh tgamma trunc y0 y1",
    2: "atan2 copysign fdim fdivide fmax fmin fmod hypot nextafter pow remainder rhypot",
    3: "fma norm3d rnorm3d",
    4: "norm4d rnorm4d",
}

ARITY = {name: count for count, names in _BY_ARITY.items() for name in names.split()}

# Only derivatives call these. Each is its operator, but gives 0 where that would make a NaN of two
# numbers: 0 * inf, 0 / 0 and inf / inf.
STRONG = {"strong_mul": "*", "strong_div": "/"}
